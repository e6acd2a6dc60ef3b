//! What an earlier version has left still opens. A released sample never changes: a new format gets a new one.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use bypassd::cluster::saved::{KnownPeer, Membership};
use bypassd::net::switched::Labels;
use bypassd::registry::settings::{SetMode, Values};
use bypassd::shared::journal::{Journal, Outcome, Total};
use bypassd::shared::meter::{Connection, Table};
use bypassd::shared::peers::node::{Health, Node};
use bypassd::shared::store::Stored;
use bypassd_core::access::Policy;
use bypassd_core::policy::{Mode, Reason, Unsealed, Unsupervised};
use bypassd_core::record::Record;
use bypassd_ipc::client_rules::ClientRules;
use bypassd_ipc::protocol::{FromHelper, Request, ToHelper};
use bypassd_ipc::{Paths, records};
use bypassd_sys::seccomp::Notification;
use bypassd_sys::tcp::tcp_socket;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

const RECORD: &str = include_str!("samples/record-1.json");

fn load(record: &str) -> std::io::Result<Record> {
    let runtime = tempfile::tempdir()?;
    fs::create_dir_all(runtime.path().join("bypassd/namespaces"))?;
    fs::write(runtime.path().join("bypassd/namespaces/c1.json"), record)?;
    records::load(&Paths::new(runtime.path()), "c1")
}

#[test]
fn a_record() {
    let record = load(RECORD).unwrap();
    assert_eq!((record.name.as_str(), record.netns_inode, record.publishes_tcp), ("web", 4026532001, true));
    let (attachment, options) = (&record.attachments[0], &record.attachments[0].network.options);
    assert_eq!([attachment.addresses[1].to_string(), attachment.gateways[0].to_string()], ["fd00::2/64", "10.89.0.1"]);
    let values = ["mode", "exclude", "outbound_interface", "loopback"].map(|name| options.get(name).unwrap());
    assert_eq!(values, ["egress", "192.0.2.0/24", "eth1", "switch"]);
    let [owner, member] = ["c1", "c2"].map(|id| record.container(id).unwrap());
    assert!(owner.traps.accept && owner.net_admin);
    assert_eq!(record.unsealed("c1"), Some(Unsealed::OldFilter));
    assert_eq!((member.unsupervised, member.mode, member.row), (Some(Unsupervised::OptedOut), Some(Mode::Off), 1));
}

#[test]
fn a_record_may_gain_fields_but_another_version_is_refused() {
    assert_eq!(load(&RECORD.replace("\"name\"", "\"later\": 1, \"name\"")).unwrap(), load(RECORD).unwrap());
    let error = load(&RECORD.replace("\"version\": 1", "\"version\": 999")).unwrap_err();
    assert!(error.to_string().contains("format 999"), "{error}");
}

#[test]
fn the_settings() {
    let sample = include_str!("samples/settings-1.json");
    let values: Values = serde_json::from_str(sample).unwrap();
    assert_eq!(values.modes["n1"], SetMode { mode: Mode::Egress, configured: Mode::Full });
    assert_eq!(values.network_directories, ["/srv/podman/networks".into()].into());
    assert_eq!(serde_json::to_string_pretty(&values).unwrap(), sample.trim_end());
}

#[test]
fn a_node_in_consul() {
    let (sample, ranges) = (include_str!("samples/node-1.json"), ["10.200.0.0/16", "fd20::/48"]);
    let parse = |text: &str| Node::parse(text.as_bytes(), &ranges.map(|range| range.parse().unwrap()));
    let node = parse(sample).unwrap();
    assert_eq!((node.address.port(), node.containers[0].name(), node.endpoints()), (7490, "web", 3));
    assert_eq!(parse(&sample.replace("\"name\"", "\"later\": 1, \"name\"")), Ok(node));
    assert!(parse(&sample.replace("\"format\": 1", "\"format\": 999")).unwrap_err().contains("format 999"));
}

#[test]
fn a_membership_of_a_cluster() {
    let sample = include_str!("samples/membership-1.json");
    let Membership { access, subnets, secrets, run, .. } = Membership::parse(sample.as_bytes()).unwrap();
    assert_eq!((&*access.address.to_string(), access.token()), ("https://consul.example:8501", Some("sample-token")));
    assert_eq!((&*subnets[0].to_string(), &*secrets[0].0, run), ("10.200.7.0/24", "sample-secret", 3));
    // It has no keys of its own. It gets new ones, which count once Consul has them.
    let [one, other] = [(); 2].map(|()| Membership::parse(sample.as_bytes()).unwrap());
    assert!(one.seed != other.seed && !one.keys_known && !one.encrypt);
    assert!(Membership::parse(br#"{"version": 999}"#).unwrap_err().contains("format 999"));
}

#[test]
fn another_node_as_it_was_last_known() {
    let sample = include_str!("samples/peer-1.json");
    let KnownPeer { peer, index, .. } = KnownPeer::parse(sample.as_bytes()).unwrap();
    assert_eq!((&*peer.node.name, peer.health, peer.endpoints, index), ("right", Health::Suspect, 1, 41));
    assert!(KnownPeer::parse(sample.replace("\"version\": 1", "\"version\": 999").as_bytes()).is_none());
}

#[test]
fn the_names_of_stored_descriptors() {
    let names: Vec<_> = include_str!("samples/stored-names-1.txt").lines().collect();
    let stored: Vec<_> = names.iter().map(|name| Stored::parse(name).unwrap()).collect();
    // They are also removed by name.
    assert_eq!(stored.iter().map(Stored::to_string).collect::<Vec<_>>(), names);
    assert!(matches!(
        &stored[..],
        [
            Stored::Handshake { serial: 4096 },
            Stored::Listener { serial: 4097, .. },
            Stored::Journal { .. },
            Stored::OwnNamespace { .. },
            Stored::PodmanNamespace { .. },
            Stored::CrashStore { .. },
        ]
    ));
}

#[test]
fn the_name_of_a_stored_node_port() {
    let (name, stored) = ("1c.00000000000000db", Stored::NodePort { node: "00000000000000db".parse().unwrap() });
    assert_eq!(stored.to_string(), name);
    assert_eq!(Stored::parse(name), Some(stored));
}

fn journal_file(words: &str) -> File {
    let file = tempfile::tempfile().unwrap();
    for (position, value) in words.lines().filter(|line| !line.starts_with('#')).flat_map(|line| line.split_once(' ')) {
        file.write_all_at(&value.parse::<u64>().unwrap().to_ne_bytes(), 8 * position.parse::<u64>().unwrap()).unwrap();
    }
    file
}

#[test]
fn a_journal() {
    let journal = Journal::open(journal_file(include_str!("samples/journal-1.txt")).as_fd()).unwrap();
    let counted = |row| -> Vec<_> {
        Outcome::all().map(|outcome| (outcome, journal.count(row, outcome))).filter(|entry| entry.1 > 0).collect()
    };
    assert_eq!(
        counted(0),
        [(Outcome::SwitchedOut, 100), (Outcome::SwitchedIn, 200), (Outcome::Left(Reason::Loopback), 3)]
    );
    assert_eq!(counted(1), [(Outcome::Relayed(Reason::LocalClient), 4), (Outcome::Refused(Reason::Limit), 5)]);
    assert_eq!(journal.occupied(), [1]);
    let (slot, call) = (journal.slot(1), Notification::from(journal.slot(1).notification));
    assert_eq!([call.id, call.args[0], slot.source.load(Relaxed), slot.note.load(Relaxed)], [71, 9, 4097, 1]);
}

#[test]
fn a_journal_from_before_bytes_were_kept_has_its_switched_connections_uncounted() {
    let file = journal_file(include_str!("samples/journal-1.txt"));
    for _ in 0..2 {
        let journal = Journal::open(file.as_fd()).unwrap();
        assert_eq!([0, 1].map(|row| journal.total(row, Total::Uncounted).load(Relaxed)), [300, 0]);
    }
}

#[test]
fn the_rules_for_a_containers_clients() {
    let rules = ClientRules::read("tests/samples/client-rules-1.json".as_ref()).unwrap().unwrap();
    assert!(rules.networks.contains("5f0c1d") && Policy::parse(&rules.policies[0]).unwrap().has_rules(true));
}

#[test]
fn the_meters_connections() {
    let (_, left) = Table::open(journal_file(include_str!("samples/connections-1.txt")).as_fd()).unwrap();
    let [(0, 77, Connection { cookie: 4242, row: 1, outcome, counted: [100, 200], details: Some(details) })] = left[..]
    else {
        panic!("{left:?}")
    };
    assert_eq!(
        (outcome, format!("{} {}", details.local, details.peer)),
        (Outcome::SwitchedOut, "10.89.0.2:40000 192.0.2.7:443".into())
    );
    assert_eq!(details.program, Some((812, *b"curl\0\0\0\0\0\0\0\0\0\0\0\0")));
    assert_eq!(["1t", "1a"].map(Stored::parse), [Some(Stored::Connections), Some(Stored::Announcements)]);
}

#[test]
fn a_journal_of_another_version_is_refused() {
    let error = Journal::open(journal_file("0 999").as_fd()).unwrap_err();
    assert!(error.to_string().contains("format 999"), "{error}");
}

#[test]
fn the_label_of_a_switched_socket() {
    let socket = tcp_socket(false).unwrap();
    futimens(&socket, &TimeSpec::new(0, 0x3a12_0050), &TimeSpec::new(0, 1)).unwrap();
    let record = Record { addresses: vec![[10, 89, 1, 2].into(), [10, 89, 0, 2].into()], ..load(RECORD).unwrap() };
    let label = Labels::of(&record).read(&socket).unwrap();
    assert_eq!((label.address.to_string().as_str(), label.inbound, label.bound), ("10.89.0.2:80", true, false));
}

#[test]
fn the_messages_of_a_port_helper_that_outlives_an_upgrade() {
    let lines: Vec<_> = include_str!("samples/port-helper-1.jsonl").lines().collect();
    assert_eq!(serde_json::from_str::<Request>(lines[0]).unwrap(), Request::Publish { owner: "c1".into() });
    for line in &lines[1..6] {
        serde_json::from_str::<FromHelper>(line).unwrap();
    }
    let answers = [ToHelper::Taken, ToHelper::Relay { container_port: 80, ends: None, reason: None }];
    assert_eq!(answers.map(|answer| serde_json::to_string(&answer).unwrap()), lines[6..]);
}
