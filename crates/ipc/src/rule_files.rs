//! Rules as a user gives them: typed, or as `@FILE`.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use bypassd_core::access::{MAX_RULES, Rule, parse_rules};
use bypassd_core::policy::bare;

const MAX_FILE: u64 = 32 << 20;

/// A user's file, which may be huge or no plain file.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, Vec::new());
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is no plain file"));
    }
    if file.take(MAX_FILE + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE >> 20)));
    }
    Ok(bytes)
}

pub fn read_text(path: &Path) -> Result<String, String> {
    let bytes = read_bytes(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The path after the `@`, if this is one. No shell expands a `~` there.
pub fn path_of(item: &str) -> Option<PathBuf> {
    let path = bare(bare(item).strip_prefix('@')?);
    let home = path.strip_prefix("~/").zip(std::env::var_os("HOME"));
    let path = home.map_or_else(|| path.into(), |(rest, home)| Path::new(&home).join(rest));
    Some(std::path::absolute(&path).unwrap_or(path))
}

/// The same text with each path made absolute, for another process to read.
pub fn anchor(typed: &str) -> String {
    let items = typed.split(',').map(|item| path_of(item).map_or(item.into(), |path| format!("@{}", path.display())));
    items.collect::<Vec<_>>().join(",")
}

pub fn read(typed: &str) -> Result<Vec<Rule>, String> {
    let mut rules = Vec::new();
    for item in typed.split(',') {
        let path = path_of(item);
        let text = match &path {
            Some(path) => read_text(path)?,
            None => item.into(),
        };
        for rule in parse_rules(&text) {
            let placed = |(line, why)| {
                path.iter().map(|path| format!("{}, line {line}: ", path.display())).chain([why]).collect::<String>()
            };
            rules.push(rule.map_err(placed)?);
            if rules.len() > MAX_RULES {
                return Err(format!("a policy holds at most {MAX_RULES} rules; use wider ranges, or *.name"));
            }
        }
    }
    Ok(rules)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_saved(bytes: &[u8]) -> Result<String, String> {
        let file = tempfile::NamedTempFile::with_suffix(" list.txt").unwrap();
        std::fs::write(&file, bytes).unwrap();
        Ok(read(&format!("'@{}', c", file.path().display()))?.iter().map(|rule| format!("{rule} ")).collect())
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let text = "\u{feff}# Ours\r\n\r\nA.Example.  # first\r\n\t\"https://Bücher.example/x\",\u{a0}\r\n";
        let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(read_saved(bytes).unwrap(), "a.example xn--bcher-kva.example:443 c ");
        }
        assert!(read_saved(b"a\nb\xfccher.example\n").unwrap_err().contains("list.txt, line 2: rule"));
    }
}
