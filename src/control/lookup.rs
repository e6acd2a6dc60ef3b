//! Looking a name up as a container would: in its `/etc/hosts`, and then with its first name server.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use bypassd_sys::netns::NetNs;
use bypassd_sys::process::Tid;
use hickory_proto::op::{Message, Query};
use hickory_proto::rr::{Name, RecordType};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_FILE: u64 = 1 << 20;

/// The container can put anything in the file's place, so this follows no link and waits for no pipe.
fn read_file(process: Tid, name: &str) -> String {
    let (path, mut bytes) = (format!("/proc/{}/root/etc/{name}", process.0), Vec::new());
    let file = OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let _ = file.and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The words of each line, without comments.
fn lines(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace().collect())
}

fn ask(namespace: &NetNs, server: IpAddr, name: &Name, kind: RecordType) -> io::Result<Option<IpAddr>> {
    let any: IpAddr = if server.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
    let socket = namespace.enter(|| UdpSocket::bind((any, 0)))?;
    let (mut query, mut answer) = (Message::query(), [0; 4096]);
    query.add_query(Query::query(name.clone(), kind)).metadata.recursion_desired = true;
    socket.set_read_timeout(Some(TIMEOUT)).and_then(|()| socket.connect(SocketAddr::new(server, 53)))?;
    socket.send(&query.to_vec().map_err(io::Error::other)?)?;
    let size =
        socket.recv(&mut answer).map_err(|_| io::Error::other(format!("its name server {server} gives no answer")))?;
    let answer = Message::from_vec(&answer[..size]).map_err(io::Error::other)?;
    Ok(answer.answers.iter().find_map(|record| record.data.ip_addr()))
}

/// The name's first address, IPv4 before IPv6. `process` is one of the container's.
pub(super) fn lookup(namespace: &NetNs, process: Tid, name: &str) -> io::Result<Option<IpAddr>> {
    let is_listed = |words: &Vec<&str>| words.iter().skip(1).any(|word| word.eq_ignore_ascii_case(name));
    if let Some(listed) = lines(&read_file(process, "hosts")).filter(is_listed).find_map(|words| words[0].parse().ok())
    {
        return Ok(Some(listed));
    }
    let server = |words: Vec<&str>| words.get(1).filter(|_| words[0] == "nameserver")?.parse().ok();
    let Some((server, mut name)) =
        lines(&read_file(process, "resolv.conf")).find_map(server).zip(Name::from_utf8(name).ok())
    else {
        return Ok(None);
    };
    name.set_fqdn(true);
    let kinds = [RecordType::A, RecordType::AAAA].into_iter();
    kinds.map(|kind| ask(namespace, server, &name, kind)).find_map(Result::transpose).transpose()
}
