//! The files that hold each namespace's [`Record`]. The daemon writes them; the plugin, the hook and the port helper
//! read them.

use std::path::Path;
use std::{fs, io};

use bypassd_core::record::{Record, is_id};

use crate::Paths;
use crate::files::json_files;

pub fn load(paths: &Paths, owner: &str) -> io::Result<Record> {
    if !is_id(owner) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    read(&paths.record(owner))
}

/// Every record that can be read.
pub fn all(paths: &Paths) -> impl Iterator<Item = Record> {
    json_files(paths.records()).flat_map(|path| read(&path))
}

fn read(path: &Path) -> io::Result<Record> {
    let record: Record = serde_json::from_slice(&fs::read(path)?)?;
    if record.version != Record::VERSION {
        let (path, version) = (path.display(), record.version);
        return Err(io::Error::other(format!("{path} has format {version}, not {}", Record::VERSION)));
    }
    Ok(record)
}

/// Replaces the file atomically, so that no reader sees half of it, even after a crash.
pub fn save(paths: &Paths, record: &Record) -> io::Result<()> {
    let path = paths.record(&record.owner);
    let temporary = path.with_extension("new");
    let bytes = serde_json::to_vec(record)?;
    let written = fs::create_dir_all(paths.records()).and_then(|()| fs::write(&temporary, bytes));
    written.and_then(|()| fs::rename(&temporary, &path)).map_err(|error| {
        let _ = fs::remove_file(&temporary);
        let hint = "see that its directory has room and can be written";
        io::Error::new(error.kind(), format!("cannot write {}: {error}; {hint}", path.display()))
    })
}
