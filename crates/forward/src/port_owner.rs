//! Finds in `/proc` which process uses a port, to name it in an "address already in use" error.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use bypassd_core::ports::Transport;

/// Returns a text such as `nginx, pid 812`. In Podman's user namespace, only the processes inside it can be found.
pub(crate) fn find(transport: Transport, wanted: SocketAddr) -> Option<String> {
    let tables = ["", "6"].map(|family| fs::read_to_string(format!("/proc/net/{}{family}", transport.name())));
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    let links: Vec<PathBuf> = rows.filter_map(|row| conflicting_socket(row, transport, wanted)).collect();
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let mut fds = fs::read_dir(process.path().join("fd")).ok()?.flatten();
        fds.find(|fd| fs::read_link(fd.path()).is_ok_and(|link| links.contains(&link)))?;
        Some(match fs::read_to_string(process.path().join("comm")).ok()?.trim() {
            "rootlessport" => format!("another container's rootlessport, pid {pid}"),
            name => format!("{name}, pid {pid}"),
        })
    })
}

/// If the socket in this row of `/proc/net` conflicts with `wanted`, returns what its descriptors link to.
fn conflicting_socket(row: &str, transport: Transport, wanted: SocketAddr) -> Option<PathBuf> {
    const LISTENING: &str = "0A";
    let columns: Vec<&str> = row.split_whitespace().collect();
    let &[_, local, _, state, _, _, _, _, _, inode, ..] = columns.as_slice() else { return None };
    let (address, port) = local.split_once(':')?;
    let address = parse_address(address)?;
    let overlaps = address.is_unspecified() || wanted.ip().is_unspecified() || address == wanted.ip();
    let holds =
        u16::from_str_radix(port, 16) == Ok(wanted.port()) && (transport == Transport::Udp || state == LISTENING);
    (overlaps && holds).then(|| format!("socket:[{inode}]").into())
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn parse_address(hex: &str) -> Option<IpAddr> {
    let word = |start| Some(u32::from_str_radix(hex.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..hex.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    match <[u8; 4]>::try_from(bytes) {
        Ok(bytes) => Some(bytes.into()),
        Err(bytes) => Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}
