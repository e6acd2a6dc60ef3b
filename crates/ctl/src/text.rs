//! Formats tables and sizes for a terminal, and escapes untrusted text.

pub(crate) use bypassd_core::text::sanitize;
use comfy_table::{Table, presets};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

/// A table without borders, like Podman's. An empty cell shows a dash, so that columns can be counted.
pub(crate) fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    let cell = |text: String| if text.is_empty() { "-".into() } else { sanitize(&text) };
    table.add_rows(rows.into_iter().map(|row| row.map(cell)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// In the local time zone.
pub(crate) fn time(microseconds: u64) -> String {
    let time = Timestamp::from_microsecond(microseconds as i64).unwrap_or_default();
    ZonedDateTime::new(time, TimeZone::system()).strftime("%F %T").to_string()
}

pub(crate) fn bytes(count: u64) -> String {
    let mut value = count as f64;
    for unit in ["kB", "MB", "GB", "TB", "PB", "EB"].into_iter().take_while(|_| count >= 1000) {
        value /= 1000.0;
        if value < 999.95 {
            return format!("{value:.1} {unit}");
        }
    }
    format!("{count} B")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_control_the_terminal() {
        let name = "a\x1b[2J\n\u{9b}\u{202e}é".to_owned();
        assert_eq!(
            table(["NAME", "MODE"], [[name, String::new()]]).lines().last().unwrap(),
            r"a\u{1b}[2J\n\u{9b}\u{202e}é  -"
        );
    }

    #[test]
    fn sizes_have_at_most_three_digits_before_the_point() {
        assert_eq!([999, 1000, 999_960, u64::MAX].map(bytes), ["999 B", "1.0 kB", "1.0 MB", "18.4 EB"]);
    }
}
