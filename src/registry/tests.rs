//! The registry's decisions, with a made-up clock and no supervisor.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use bypassd_core::policy::{Local, Mode, Unsealed, Unsupervised};
use bypassd_core::record::{Attachment, Container, Network, Record, Traps};
use bypassd_ipc::protocol::{Announce, Attach, Expected};
use bypassd_sys::selinux::Rights;

use super::admission::{self, Host, MAX_LISTENERS_PER_NAMESPACE, RESERVED_LISTENERS};
use super::state::{GRACE, MAX_ADDRESSES, MAX_CONTAINERS, State, Sweep};
use super::sweeper::next_sweep;
use crate::shared::journal::ROWS;
use crate::shared::store::{MAX_LISTENERS, MAX_NAMESPACES};

const OWNER: &str = "0123456789abcdef";
const INODE: u64 = 7;
const HOST: Host =
    Host { has_features: true, can_seal: true, can_guard_listeners: || true, listeners: 0, rights: Rights::ALL };
const SECOND: Duration = Duration::from_secs(1);

fn attach(network_id: &str, address: u32) -> Attach {
    let mut network = Network { id: network_id.into(), ..Network::default() };
    (network.options.mode, network.options.local) = (Mode::Full, Local::Bridge);
    let addresses = vec![IpAddr::from(Ipv4Addr::from(address)).into()];
    let attachment = Attachment { network, addresses, ..Attachment::default() };
    Attach {
        owner: OWNER.into(),
        name: "web".into(),
        netns_path: "/netns/a".into(),
        publishes_tcp: false,
        attachment,
        rules: Default::default(),
    }
}

fn announce(id: &str) -> Announce {
    Announce {
        owner: OWNER.into(),
        id: id.into(),
        name: String::new(),
        mode: None,
        obstacle: None,
        mistyped: None,
        rules: Default::default(),
        net_admin: false,
        killable: true,
        stream: true,
        unsealed: None,
        selinux_label: None,
        expected: None,
    }
}

fn empty(now: Instant) -> State {
    State::new(Record::new(OWNER, [1, 2]), now)
}

fn attached(request: Attach) -> State {
    let mut state = empty(Instant::now());
    state.attach(request, INODE);
    state
}

fn admit(request: Announce, host: &Host) -> Container {
    attached(attach("n1", 1)).admit(request, host).unwrap().0
}

/// Starts a container with one listener. Gives its row, and whether that is to be cleared.
fn run(state: &mut State, id: &str, serial: u64) -> Option<(usize, bool)> {
    let (container, is_new_row) = state.admit(announce(id), &HOST)?;
    state.add_listener(serial, id.into());
    Some((container.row, is_new_row))
}

#[test]
fn the_first_obstacle_is_the_reason_and_leaves_no_traps() {
    let full = MAX_LISTENERS - RESERVED_LISTENERS;
    let host = |has_features, listeners, label_sockets| Host {
        has_features,
        listeners,
        rights: Rights { label_sockets, ..Rights::ALL },
        ..HOST
    };
    for (mode, obstacle, host, expected) in [
        (Some(Mode::Off), Some(Unsupervised::NoHook), host(false, full, false), Unsupervised::OptedOut),
        (None, Some(Unsupervised::NoHook), host(false, full, false), Unsupervised::NoHook),
        (None, None, host(false, full, false), Unsupervised::Kernel),
        (None, None, host(true, full, false), Unsupervised::Limit),
        (None, None, host(true, full - 1, false), Unsupervised::Selinux),
    ] {
        let container = admit(Announce { mode, obstacle, ..announce(OWNER) }, &host);
        assert_eq!((container.unsupervised, container.traps), (Some(expected), Traps::default()));
    }
    assert_eq!(admit(announce(OWNER), &host(true, full - 1, true)).unsupervised, None);
}

#[test]
fn accept_is_trapped_only_where_clients_are_handed_over() {
    for (publishes_tcp, mode, local, accept, stream) in [
        (false, None, Local::Bridge, false, false),
        (true, None, Local::Bridge, true, false),
        (true, Some(Mode::Egress), Local::Bridge, false, false),
        (false, None, Local::Pair, true, false),
        (false, None, Local::Sockmap, true, true),
    ] {
        let mut request = Attach { publishes_tcp, ..attach("n1", 1) };
        request.attachment.network.options.local = local;
        let (container, _) = attached(request).admit(Announce { mode, ..announce(OWNER) }, &HOST).unwrap();
        assert_eq!(
            container.traps,
            Traps { accept, stream, killable: !accept, seal: true, direct: false, peer_name: false },
            "{mode:?} {local:?}"
        );
    }
}

#[test]
fn accept_is_direct_only_where_a_host_listener_is_safe_and_gets_every_client() {
    for (host, local, direct) in [
        (HOST, Local::Bridge, true),
        (HOST, Local::Pair, false),
        (Host { can_seal: false, ..HOST }, Local::Bridge, false),
        (Host { can_guard_listeners: || false, ..HOST }, Local::Bridge, false),
    ] {
        let mut request = Attach { publishes_tcp: true, ..attach("n1", 1) };
        let options = &mut request.attachment.network.options;
        (options.local, options.accept) = (local, bypassd_core::policy::Accept::Direct);
        let traps = attached(request).admit(announce(OWNER), &host).unwrap().0.traps;
        assert_eq!((traps.direct, traps.accept, traps.killable), (direct, !direct, direct));
    }
}

#[test]
fn a_container_that_cannot_be_sealed_is_still_supervised() {
    let rights = Rights { act_as: false, ..Rights::ALL };
    for (can_seal, unsealed, expected) in [
        (false, Some(Unsealed::OldFilter), Unsealed::Host),
        (true, Some(Unsealed::OldFilter), Unsealed::OldFilter),
        (true, None, Unsealed::Selinux),
    ] {
        let container = admit(Announce { unsealed, ..announce(OWNER) }, &Host { can_seal, rights, ..HOST });
        assert_eq!((container.unsupervised, container.unsealed, container.traps.seal), (None, Some(expected), false));
    }
}

#[test]
fn a_hook_that_runs_before_the_plugin_is_judged_by_the_networks_that_it_expects() {
    let mut state = empty(Instant::now());
    let expected = Some(Expected { networks: vec![attach("n1", 1).attachment.network], publishes_tcp: true });
    assert!(state.admit(Announce { expected, ..announce(OWNER) }, &HOST).unwrap().0.traps.accept);
    assert_eq!(state.name(0), &OWNER[..12]);
    state.attach(attach("n1", 1), INODE);
    assert_eq!((state.name(0), state.record().publishes_tcp), ("web", true));
}

#[test]
fn an_announcement_replaces_what_was_noted_of_a_missed_answer() {
    let mut state = attached(attach("n1", 1));
    state.add_unsupervised_owner(Unsupervised::NoAnswer);
    assert_eq!(state.mark_unanswered(OWNER), None);
    state.admit(announce(OWNER), &HOST);
    assert_eq!(state.mark_unanswered(OWNER), Some(0));
    let [entry] = &state.record().containers[..] else { panic!("the owner is not listed once") };
    assert_eq!((entry.unsupervised, entry.traps), (Some(Unsupervised::NoAnswer), Traps::default()));
}

#[test]
fn a_full_pod_shares_the_last_row_and_then_takes_only_the_place_of_an_ended_member() {
    let mut state = attached(attach("n1", 1));
    assert_eq!(run(&mut state, OWNER, 0), Some((0, false)));
    for index in 1..MAX_CONTAINERS - 1 {
        assert_eq!(run(&mut state, &format!("c{index}"), index as u64), Some((index.min(ROWS - 1), index < ROWS)));
    }
    state.admit(announce("ended"), &HOST).unwrap();
    assert_eq!(run(&mut state, "last", 1000), Some((ROWS - 1, false)));
    assert!(state.record().container("ended").is_none());
    assert_eq!(run(&mut state, "extra", 1001), None);
    state.remove_listener(5);
    assert_eq!(run(&mut state, "extra", 1001), Some((5, true)));
}

#[test]
fn namespaces_and_listeners_are_refused_at_their_limits() {
    assert!(admission::check_id(OWNER).is_ok() && admission::check_id("../x").is_err());
    assert!(admission::check_namespace(MAX_NAMESPACES - 1).is_ok());
    assert!(admission::check_namespace(MAX_NAMESPACES).is_err());
    let mut state = attached(attach("n1", 1));
    assert!(admission::check_listener(&state, MAX_LISTENERS).is_err());
    for serial in 0..MAX_LISTENERS_PER_NAMESPACE as u64 {
        admission::check_listener(&state, MAX_LISTENERS - 1).unwrap();
        state.add_listener(serial, OWNER.into());
    }
    assert!(admission::check_listener(&state, 0).unwrap_err().to_string().contains("one in web has no network"));
}

#[test]
fn a_container_ends_with_its_last_listener_and_only_the_owner_stays_listed() {
    let mut state = attached(attach("n1", 1));
    run(&mut state, OWNER, 1);
    run(&mut state, "member", 2);
    state.add_listener(3, "member".into());
    let ended = [2, 2, 3, 1].map(|serial| state.remove_listener(serial).map(|(_, ended)| ended));
    assert_eq!(ended, [Some(false), None, Some(true), Some(true)]);
    assert_eq!(state.record().containers.iter().map(|entry| &entry.id).collect::<Vec<_>>(), [OWNER]);
}

#[test]
fn the_end_of_an_exec_does_not_end_a_container_that_has_lost_its_listener() {
    let mut state = attached(attach("n1", 1));
    state.add_unsupervised_owner(Unsupervised::LostListener);
    state.add_listener(1, OWNER.into());
    assert_eq!(state.remove_listener(1), Some((OWNER.into(), false)));
}

#[test]
fn attaching_again_replaces_the_network_and_addresses_keep_their_positions() {
    let mut state = attached(attach("n1", 1));
    for (network, address) in [("n2", 2), ("n1", 3), ("n2", 1)] {
        state.attach(attach(network, address), INODE);
    }
    state.detach("n2");
    assert_eq!(state.record().attachments, [attach("n1", 3).attachment]);
    assert_eq!(state.record().addresses, [1, 2, 3].map(Ipv4Addr::from));
    (0..2 * MAX_ADDRESSES as u32).for_each(|address| state.attach(attach("n1", address), INODE));
    assert_eq!(state.record().addresses.len(), MAX_ADDRESSES);
}

#[test]
fn a_restart_shows_in_the_inode_while_the_namespace_is_held_and_otherwise_in_its_path() {
    let (state, same_path) = (attached(attach("n1", 1)), attach("n2", 2));
    let other_path = Attach { netns_path: "/netns/b".into(), ..attach("n2", 2) };
    assert!(state.is_earlier_run(&same_path, INODE + 1, true) && !state.is_earlier_run(&other_path, INODE, true));
    assert!(state.is_earlier_run(&other_path, INODE, false) && !state.is_earlier_run(&same_path, INODE + 1, false));
    assert!(!empty(Instant::now()).is_earlier_run(&other_path, INODE, false));
}

#[test]
fn a_namespace_is_torn_down_once_its_networks_listeners_and_ports_are_all_gone() {
    let mut state = attached(attach("n1", 1));
    assert!(!state.is_torn_down(false));
    state.add_listener(1, OWNER.into());
    state.detach("n1");
    assert!(!state.is_torn_down(false));
    state.remove_listener(1);
    assert!(state.is_torn_down(false) && !state.is_torn_down(true));
}

#[test]
fn a_mode_needs_a_commit_if_it_is_new_or_was_not_saved() {
    let mut state = attached(attach("n1", 1));
    assert!(!state.set_network_mode("n1", Mode::Full) && !state.set_network_mode("n2", Mode::Off));
    assert!(state.set_network_mode("n1", Mode::Off));
    assert_eq!(state.admit(announce(OWNER), &HOST).unwrap().0.unsupervised, Some(Unsupervised::ModeOff));
    state.set_unsaved(true);
    assert!(state.set_network_mode("n1", Mode::Off) && !state.set_network_mode("n2", Mode::Off));

    assert!(state.set_container_mode(OWNER, Mode::Egress) && !state.set_container_mode("other", Mode::Off));
    assert_eq!(state.record().containers[0].mode, Some(Mode::Egress));
}

#[test]
fn each_step_of_a_start_puts_the_sweep_off() {
    let start = Instant::now();
    let mut state = empty(start);
    let sweep = |state: &State, after| state.sweep(false, start + after, |_| unreachable!("it has no network"));
    assert_eq!([sweep(&state, GRACE - SECOND), sweep(&state, GRACE)], [Sweep::TooEarly, Sweep::Remove]);
    state.touch(start + SECOND);
    assert_eq!([sweep(&state, GRACE), sweep(&state, GRACE + SECOND)], [Sweep::TooEarly, Sweep::Remove]);
}

#[test]
fn an_attached_namespace_is_swept_only_when_it_is_unused_and_the_kernel_has_dropped_it() {
    let start = Instant::now();
    let (mut state, late) = (empty(start), start + 2 * GRACE);
    state.attach(attach("n1", 1), INODE);
    assert_eq!(state.sweep(false, late, |_| false), Sweep::Remove);
    assert_eq!(state.sweep(false, late, |_| true), Sweep::Keep);
    assert_eq!(state.sweep(true, late, |_| false), Sweep::Keep);
    state.add_listener(1, OWNER.into());
    assert_eq!(state.sweep(false, late, |_| false), Sweep::Keep);
}

#[test]
fn a_sweep_is_due_only_while_something_is_unused_and_changes_do_not_put_it_off() {
    let now = Instant::now();
    assert_eq!(next_sweep(None, false, now), None);
    let due = next_sweep(None, true, now);
    assert_eq!([due, next_sweep(due, true, now + SECOND)], [Some(now + GRACE); 2]);
    assert_eq!(next_sweep(due, false, now + SECOND), None);
}
