//! Fuzz checks of what the daemon reads from OCI runtimes, its clients, the kernel and systemd.

use std::fmt::Debug;
use std::io;
use std::ops::ControlFlow;

use bypassd::app::handshake;
use bypassd::registry::settings::Values;
use bypassd::shared::store::Stored;
use bypassd_core::netlink::{Attributes, push_attribute};
use bypassd_core::nftables::{self, Dumps, Owner};
use bypassd_core::policy::{Options, Rules};
use bypassd_core::ports;
use bypassd_core::record::{Record, is_id};
use bypassd_dbus::varlink::{Call, frame};
use bypassd_ipc::protocol::{FromHelper, Request, ToHelper};
use bypassd_ipc::sockmap;
use bypassd_sys::{procfs, sockaddr};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn handshake(input: &[u8]) -> bool {
    let Ok(Some(hello)) = handshake::parse(input) else { return false };
    assert!(is_id(&hello.owner) && is_id(&hello.container), "these become parts of file names");
    // A stream may deliver it in pieces, and no piece may be refused or read as another's.
    if let Some(early) = handshake::parse(&input[..input.len() / 2]).expect("half a message is no error") {
        assert_eq!(early, hello);
    }
    true
}

/// What is read as a `T` can be written, and then reads as the same.
fn round_trip<T: Debug + DeserializeOwned + Serialize>(input: &[u8]) -> bool {
    let Ok(value) = serde_json::from_slice::<T>(input) else { return false };
    let again: T = serde_json::from_slice(&serde_json::to_vec(&value).unwrap()).unwrap();
    assert_eq!(format!("{again:?}"), format!("{value:?}"));
    true
}

pub fn request(input: &[u8]) -> bool {
    round_trip::<Request>(input)
}

pub fn helper_link(input: &[u8]) -> bool {
    round_trip::<FromHelper>(input) | round_trip::<ToHelper>(input)
}

pub fn sockmap(input: &[u8]) -> bool {
    round_trip::<sockmap::Request>(input) | round_trip::<sockmap::Answer>(input)
}

pub fn record(input: &[u8]) -> bool {
    round_trip::<Record>(input)
}

pub fn settings(input: &[u8]) -> bool {
    round_trip::<Values>(input)
}

pub fn varlink(input: &[u8]) -> bool {
    let Ok(call) = serde_json::from_slice::<Call>(input) else { return false };
    // Errors quote the caller's words, and a zero byte would end the reply there.
    let framed = frame(&call).unwrap();
    assert_eq!(framed.iter().position(|&byte| byte == 0), Some(framed.len() - 1));
    assert_eq!(serde_json::from_slice::<Call>(&framed[..framed.len() - 1]).unwrap().method, call.method);
    true
}

pub fn sockaddr(input: &[u8]) -> bool {
    let Some(address) = sockaddr::parse(input) else { return false };
    let (encoded, significant) = (sockaddr::encode(address), if address.is_ipv4() { 8 } else { 24 });
    assert_eq!(encoded[..significant], input[..significant], "we would connect somewhere else than the kernel");
    assert_eq!(sockaddr::parse(&encoded), Some(address));
    true
}

pub fn fdinfo(input: &[u8]) -> bool {
    let lines = || input.split(|&byte| byte == b'\n');
    let entries: Vec<_> = procfs::epoll_entries(input).collect();
    assert_eq!(entries, lines().flat_map(procfs::epoll_entries).collect::<Vec<_>>(), "lines stand alone");
    assert!(entries.len() <= lines().filter(|line| line.starts_with(b"tfd:")).count());
    let flags = procfs::open_flags(input);
    assert_eq!(flags, lines().find(|line| line.starts_with(b"flags:")).and_then(procfs::open_flags));
    flags.is_some()
}

pub fn netlink(input: &[u8]) -> bool {
    let (found, mut written): (Vec<_>, _) = (Attributes(input).collect(), Vec::new());
    assert!(found.iter().map(|(_, value)| 4 + value.len()).sum::<usize>() <= input.len());
    for &(kind, value) in &found {
        push_attribute(&mut written, kind, value);
        assert!(Attributes(input).word(kind).is_some());
        assert!(!Attributes(input).nested(kind).text(kind).ends_with('\0'));
    }
    assert_eq!(Attributes(&written).collect::<Vec<_>>(), found);
    !found.is_empty()
}

/// The kernel's answers, each in an attribute whose number is that of the request, `NFT_MSG_GET...`.
struct Answers<'a>(Attributes<'a>);

impl Dumps for Answers<'_> {
    fn dump(&mut self, kind: i32, _: &[u8], each: &mut dyn FnMut(&[u8]) -> ControlFlow<()>) -> io::Result<bool> {
        Ok(self.0.filter(|answer| i32::from(answer.0) == kind).all(|(_, body)| each(body).is_continue()))
    }
}

pub fn nft_rule(input: &[u8]) -> bool {
    const GET_RULE: u16 = 7;
    let read = |mut owner| {
        nftables::read(&mut Answers(Attributes(input)), &mut owner, std::time::Instant::now()).unwrap().rules
    };
    let mut is_bridge = |_: &str| true;
    let (own, podmans) = (read(Owner::Container), read(Owner::Podman(&mut is_bridge)));
    // However little of a container's rule we understand, it keeps new connections on the bridge.
    assert!(own.filters || Attributes(input).get(GET_RULE).is_none());
    let connections = [["10.89.0.2:40000", "192.0.2.1:443"], ["[fd00::2]:80", "[2001:db8::1]:40000"]];
    let connections = connections.map(|ends| ends.map(|end| end.parse().unwrap()));
    let stopped = |rules: &Rules| connections.iter().filter(|&&ends| rules.may_stop(ends)).count();
    for rules in [&own, &podmans] {
        assert!(stopped(rules) == 0 || rules.filters, "what is reset once it is open must not be switched");
    }
    stopped(&own) > 0
}

pub fn stored_name(input: &[u8]) -> bool {
    let Some(stored) = Stored::parse(&String::from_utf8_lossy(input)) else { return false };
    // Long IDs are cut when a name is written. From then on it must stay the same, since it is removed by name.
    let name = stored.to_string();
    assert_eq!(Stored::parse(&name).map(|again| again.to_string()), Some(name));
    true
}

/// One `name=value`, as after `podman network create -o`.
pub fn options(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let Some((name, value)) = text.split_once('=') else { return false };
    let (mut options, mut again) = (Options::default(), Options::default());
    let taken = options.set(name, value);
    match &taken {
        Ok(true) => assert_eq!(again.set(name, &options.get(name).unwrap()), Ok(true)),
        Ok(false) => assert!(!Options::NAMES.contains(&name)),
        Err(error) => assert!(error.0.starts_with(name), "an error names its option"),
    }
    assert_eq!(options, again, "the stored spelling means the same, and a refused value changes nothing");
    taken == Ok(true)
}

/// An argument of `bypassctl publish`, or of `unpublish`.
pub fn mappings(input: &[u8]) -> bool {
    let words = [String::from_utf8_lossy(input).into_owned()];
    let (selectors, parsed) = (ports::parse_selectors(&words), ports::parse_mappings(&words));
    for port in parsed.iter().flatten().filter(|port| port.mapping.host.port() != 0).take(4) {
        assert_eq!(ports::parse_mappings(&[port.to_string()]), Ok(vec![*port]), "its own spelling means the same");
    }
    selectors.is_ok() || parsed.is_ok()
}
