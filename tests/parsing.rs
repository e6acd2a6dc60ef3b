//! Property tests of every parser of outside input, with fixed random seeds. They include the fuzz targets' checks.

#[path = "../fuzz/checks/mod.rs"]
pub mod checks;

use std::fs;
use std::net::{IpAddr, SocketAddr};

use bypassd::app::handshake;
use bypassd::shared::store::Stored;
use bypassd_core::netlink::{Attributes, push_attribute};
use bypassd_core::policy::Options;
use bypassd_sys::process::TargetFd;
use bypassd_sys::procfs::{self, EpollEntry};
use bypassd_sys::sockaddr;
use ipnet::IpNet;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

const ID: &str = "[0-9a-f]{64}";

fn config() -> ProptestConfig {
    ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() }
}

/// A seed in which up to three short runs of bytes are replaced, and which is now and then cut short.
fn damaged(seeds: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), select(&b"\0\n 0019af-.,:/\"[]{}"[..])];
    let edits = vec((any::<Index>(), 0..3_usize, vec(byte, 0..3)), 1..4);
    (select(seeds), edits, prop::option::weighted(0.1, any::<Index>())).prop_map(|(mut bytes, edits, cut)| {
        for (position, length, new) in edits {
            let start = position.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), new);
        }
        bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len() + 1)));
        bytes
    })
}

fn check_damaged_seeds(target: &str, check: fn(&[u8]) -> bool) {
    let files = fs::read_dir(format!("{}/fuzz/seeds/{target}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut seeds: Vec<_> = files.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
    seeds.sort();
    assert!(seeds.iter().all(|seed| check(seed)), "a seed of {target} is refused, so its copies test little");
    let inputs = prop_oneof![9 => damaged(seeds), 1 => vec(any::<u8>(), 0..200)];
    let passes = |input: Vec<u8>| {
        check(&input);
        Ok(())
    };
    TestRunner::new(config()).run(&inputs, passes).unwrap();
}

macro_rules! fuzz_targets {
    ($($target:ident)*) => {
        mod damaged_input {
            $(#[test]
            fn $target() {
                super::check_damaged_seeds(stringify!($target), super::checks::$target);
            })*

            #[test]
            fn every_fuzz_target_is_here() {
                let mut here = [$(concat!(stringify!($target), ".rs")),*];
                here.sort();
                let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/targets")).unwrap();
                let mut files: Vec<_> = files.map(|file| file.unwrap().file_name()).collect();
                files.sort();
                assert_eq!(files, here);
            }
        }
    };
}

fuzz_targets!(
    network job spec port_helper containers_conf database
    request handshake helper_link sockmap varlink sockaddr fdinfo netlink nft_rule stored_name record settings options
    ticket node membership peer consul_url consul_keys mappings rules dns packet
    client_hello proxy_reply proxy_url
);

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_handshake_is_read_once_it_is_whole(owner in ID, id in ID, note in ".{0,20}", pid: i32, cut: Index) {
        let state = json!({"id": id, "pid": pid, "annotations": {"note": note}});
        let bytes = json!({"fds": ["seccompFd"], "pid": pid, "metadata": owner, "state": state}).to_string().into_bytes();
        prop_assert_eq!(handshake::parse(&bytes[..cut.index(bytes.len())]).map_err(|error| error.to_string()), Ok(None));
        let hello = handshake::parse(&bytes).unwrap().unwrap();
        prop_assert_eq!((hello.owner, hello.container), (owner, id));
    }

    #[test]
    fn a_handshake_cannot_name_a_path(owner in "[a-z]{0,4}[./:\n][a-z./]{0,4}") {
        let message = json!({"metadata": owner, "state": {"id": "c1"}});
        prop_assert!(handshake::parse(message.to_string().as_bytes()).is_err());
    }

    #[test]
    fn an_address_is_taken_at_the_lengths_that_the_kernel_takes(address: SocketAddr, length in 0..140_usize) {
        let mut bytes = sockaddr::encode(address);
        let native = socket2::SockAddr::from(address);
        prop_assert_eq!((bytes.len(), &bytes[..2]), (native.len() as usize, &native.family().to_ne_bytes()[..]));
        bytes.resize(length, 0);
        let fits = (if address.is_ipv4() { 16 } else { 24 }..=128).contains(&length);
        let parsed = sockaddr::parse(&bytes).map(|found| (found.ip(), found.port()));
        prop_assert_eq!(parsed, fits.then_some((address.ip(), address.port())));
    }

    #[test]
    fn fdinfo_gives_back_what_the_kernel_printed(flags in 0..i32::MAX, rows in vec((0..i32::MAX, any::<(u32, u64, u64)>()), 0..8)) {
        let mut text = format!("pos:\t0\nflags:\t0{flags:o}\nmnt_id:\t17\nino:\t1063\n");
        let mut entries = Vec::new();
        for (fd, (events, data, inode)) in rows {
            text += &format!("tfd: {fd:8} events: {events:8x} data: {data:16x}  pos:0 ino:{inode:x} sdev:9\n");
            entries.push(EpollEntry { fd: TargetFd(fd), events, data, inode });
        }
        prop_assert_eq!(procfs::open_flags(text.as_bytes()), Some(flags));
        prop_assert_eq!(procfs::epoll_entries(text.as_bytes()).collect::<Vec<_>>(), entries);
    }

    #[test]
    fn attributes_that_are_cut_short_are_never_read_in_part(given in vec((0..0x4000_u16, vec(any::<u8>(), 0..9)), 0..6), cut: Index) {
        let mut body = Vec::new();
        given.iter().for_each(|(kind, value)| push_attribute(&mut body, *kind, value));
        let read = |bytes| -> Vec<_> { Attributes(bytes).map(|(kind, value)| (kind, value.to_vec())).collect() };
        prop_assert_eq!(&read(&body), &given);
        prop_assert!(given.starts_with(&read(&body[..cut.index(body.len() + 1)])));
    }

    #[test]
    fn systemd_takes_every_stored_name(owner in ID, container in ID, serial: u64) {
        let name = Stored::Listener { owner, container, serial }.to_string();
        prop_assert!(name.len() <= 255 && !name.contains(':'));
        prop_assert_eq!(Stored::parse(&name).unwrap().to_string(), name);
    }

    #[test]
    fn an_excluded_range_holds_its_address(address: IpAddr, shorter_by in 0..=32_u8, separator in "[,; ]{1,2}") {
        let range = IpNet::new_assert(address, IpNet::from(address).prefix_len() - shorter_by);
        let mut options = Options::default();
        options.set("exclude", &format!("{range}{separator}{address}")).unwrap();
        prop_assert_eq!(options.exclude.len(), 2);
        prop_assert!(options.exclude.iter().all(|excluded| excluded.contains(&address.to_canonical())));
    }
}
