//! The files that hold each namespace's [`Record`]. The daemon writes them; the plugin, the hook and the port helper
//! read them.

use std::path::Path;
use std::{fs, io};

use bypassd_core::record::{Record, is_id};

use crate::Paths;

pub fn load(paths: &Paths, owner: &str) -> io::Result<Record> {
    if !is_id(owner) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    read(&paths.record(owner))
}

/// Every record that can be read.
pub fn all(paths: &Paths) -> impl Iterator<Item = Record> {
    let files = fs::read_dir(paths.records()).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|path| path.extension().is_some_and(|end| end == "json")).flat_map(|path| read(&path))
}

fn read(path: &Path) -> io::Result<Record> {
    let record: Record = serde_json::from_slice(&fs::read(path)?)?;
    if record.version != Record::VERSION {
        return Err(io::Error::other(format!(
            "{} has format {}, not {}",
            path.display(),
            record.version,
            Record::VERSION
        )));
    }
    Ok(record)
}

/// Replaces the file in one step, so that a reader or a crash never meets half of it.
pub fn save(paths: &Paths, record: &Record) -> io::Result<()> {
    let path = paths.record(&record.owner);
    let draft = path.with_extension("new");
    let bytes = serde_json::to_vec(record)?;
    let written = fs::create_dir_all(paths.records()).and_then(|()| fs::write(&draft, bytes));
    written.and_then(|()| fs::rename(&draft, &path)).map_err(|error| {
        let _ = fs::remove_file(&draft);
        let cure = "see that its directory has room and can be written";
        io::Error::new(error.kind(), format!("cannot write {}: {error}; {cure}", path.display()))
    })
}
