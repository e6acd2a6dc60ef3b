//! Finds the user's XDG directories, lists stored files, replaces a file atomically, and makes a socket's file.

use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, fs};

use socket2::{Domain, SockAddr, Socket, Type};

/// The user's directory of an XDG kind, such as `XDG_STATE_HOME` with its default `.local/state`.
pub fn user_directory(variable: &str, under_home: &str) -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    absolute(variable).or_else(|| Some(absolute("HOME")?.join(under_home)))
}

/// Where Podman keeps networks unless it is told otherwise. The daemon is told of other places.
pub fn usual_network_directory() -> Option<PathBuf> {
    Some(Path::new(&env::var_os("HOME")?).join(".local/share/containers/storage/networks"))
}

/// The `*.json` files in a directory, or none if it cannot be read.
pub fn json_files(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"))
}

/// Replaces a file in one step, so that neither a reader nor a power cut meets half of it.
pub fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = path.with_extension("new");
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written =
        fs::File::create(&temporary).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Listens at a path that only the user can open, in place of any file there.
pub fn listen_at(path: &Path, kind: Type) -> io::Result<Socket> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let (socket, _) = (Socket::new(Domain::UNIX, kind, None)?, fs::remove_file(path));
    socket.bind(&SockAddr::unix(path)?)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    socket.listen(libc::SOMAXCONN).map(|()| socket)
}
