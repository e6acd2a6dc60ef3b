//! Podman's `containers.conf`, read as Podman reads it. The plugin and `bypassctl` both use this.

mod search;
mod version;

use std::fs;
use std::path::PathBuf;

use toml::{Table, Value};

pub use search::Search;
pub use version::Version;

/// One configuration file. Settings are named `table.key`, in lower case.
#[derive(Clone, Debug)]
pub struct File {
    pub path: PathBuf,
    table: Table,
}

impl File {
    pub fn parse(path: impl Into<PathBuf>, text: &str) -> Option<Self> {
        Some(Self { path: path.into(), table: lowercase_keys(text.parse().ok()?) })
    }

    fn get(&self, name: &str) -> Option<&Value> {
        name.split_once('.').and_then(|(table, key)| self.table.get(table)?.get(key))
    }

    /// The strings of a list, without its `{append = …}`.
    pub fn strings(&self, name: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.get(name).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }
}

/// Podman takes keys in any letter case, so `[Network]` and `[network]` in one file are one table.
fn lowercase_keys(table: Table) -> Table {
    fn lowercase(value: Value) -> Value {
        match value {
            Value::Table(table) => lowercase_keys(table).into(),
            Value::Array(items) => Value::Array(items.into_iter().map(lowercase).collect()),
            other => other,
        }
    }
    let mut lowered = Table::new();
    for (key, value) in table {
        let key = key.to_ascii_lowercase();
        match (lowered.get_mut(&key), lowercase(value)) {
            (Some(Value::Table(earlier)), Value::Table(more)) => earlier.extend(more),
            (_, value) => drop(lowered.insert(key, value)),
        }
    }
    lowered
}

/// A list of strings after all files have been read.
#[derive(Debug, Default)]
pub struct List<'a> {
    /// The last file that started the list afresh. With none, `items` follow Podman's built-in ones.
    pub replaced_by: Option<&'a File>,
    /// The items, each with the file that adds it.
    pub items: Vec<(&'a str, &'a File)>,
}

/// The files in the order in which Podman reads them.
#[derive(Clone, Debug, Default)]
pub struct Files(pub Vec<File>);

impl Files {
    /// Skips files that are missing or do not parse; Podman reports the latter itself.
    pub fn read(paths: &[PathBuf]) -> Self {
        Self(paths.iter().filter_map(|path| File::parse(path, &fs::read_to_string(path).ok()?)).collect())
    }

    /// The value in effect, and the file that sets it.
    pub fn get(&self, name: &str) -> Option<(&Value, &File)> {
        self.0.iter().rev().find_map(|file| Some((file.get(name)?, file)))
    }

    pub fn text(&self, name: &str) -> Option<(&str, &File)> {
        self.get(name).and_then(|(value, file)| Some((value.as_str()?, file)))
    }

    /// A file replaces a list, unless the latest `{append = …}`, in that file or in an earlier one, is true.
    pub fn list(&self, name: &str) -> List<'_> {
        let (mut list, mut append) = (List::default(), false);
        for file in &self.0 {
            let Some(entries) = file.get(name).and_then(Value::as_array) else { continue };
            append = entries.iter().rev().find_map(|entry| entry.get("append")?.as_bool()).unwrap_or(append);
            if !append {
                list = List { replaced_by: Some(file), items: Vec::new() };
            }
            list.items.extend(file.strings(name).map(|item| (item, file)));
        }
        list
    }

    /// The file that has pasta forward published ports, so that no `rootlessport` runs. Podman 5 ignores the key.
    pub fn pasta_forwarder(&self, version: impl FnOnce() -> Version) -> Option<&File> {
        let (forwarder, file) = self.text("network.rootless_port_forwarder")?;
        (forwarder == "pasta" && version() >= Version::V6).then_some(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn files(texts: &[&str]) -> Files {
        Files(texts.iter().enumerate().flat_map(|(index, text)| File::parse(index.to_string(), text)).collect())
    }

    #[test]
    fn append_holds_until_a_file_turns_it_off() {
        let texts = ["a.b = ['1']", "a.b = ['2']", "a.b = ['3', {append = true}]", "a.b = ['4']"];
        let merged = |texts: &[&str]| {
            let files = files(texts);
            let List { replaced_by, items } = files.list("a.b");
            (replaced_by.map(|file| file.path.clone()), items.iter().map(|(item, _)| *item).collect::<String>())
        };
        assert_eq!(merged(&texts[..2]), (Some("1".into()), "2".into()));
        assert_eq!(merged(&texts), (Some("1".into()), "234".into()));
        assert_eq!(merged(&texts[2..]), (None, "34".into()));
        assert_eq!(merged(&[texts[2], "a.b = [{append = false}, '5']"]), (Some("1".into()), "5".into()));
    }

    #[test]
    fn tables_and_keys_are_taken_in_any_case_and_values_are_kept() {
        let files = files(&["\u{feff}[Network]\r\nDefault_Network = 'Fast'\r\n[network]\r\nPOOLS = [{Size = 26}]\r\n"]);
        assert_eq!(files.text("network.default_network").unwrap().0, "Fast");
        assert_eq!(files.get("network.pools").unwrap().0[0]["size"].as_integer(), Some(26));
    }

    #[test]
    fn the_pasta_forwarder_counts_from_podman_6_on() {
        let [pasta, stock] =
            ["pasta", "rootlessport"].map(|name| format!("network.rootless_port_forwarder = '{name}'"));
        assert!(files(&[&stock, &pasta]).pasta_forwarder(|| Version::V6).is_some());
        assert!(files(&[&stock, &pasta]).pasta_forwarder(|| Version::V5_7).is_none());
        assert!(files(&[&pasta, &stock]).pasta_forwarder(|| unreachable!()).is_none());
    }
}
