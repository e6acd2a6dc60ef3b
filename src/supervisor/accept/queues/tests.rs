//! A socket is a number here, and time is counted in milliseconds from a made-up start.

use std::sync::LazyLock;

use bypassd_core::policy::Route;

use super::super::source::ClientSource;
use super::super::wakeup::WakeupKind;
use super::*;

type Queues = AcceptQueues<u16>;

const PORT: u16 = 80;
const LOCAL: &str = "10.0.0.2:80";
const LOCAL_V6: &str = "[fd00::2]:80";

fn ms(millis: u64) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_millis(millis)
}

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn peer(id: u16) -> SocketAddr {
    ([192, 0, 2, 1], id).into()
}

fn client(id: u16, source: ClientSource, local: SocketAddr, now: Instant) -> PendingClient<u16> {
    PendingClient::switched(id, false, source, Route::of_pair(local.ip()), now)
}

fn published(id: u16, now: Instant) -> PendingClient<u16> {
    let source = ClientSource::Published { client: peer(id), dialled: peer(0).ip(), port: PORT, interface: None };
    client(id, source, address(LOCAL), now)
}

fn remote(id: u16, local: &str) -> PendingClient<u16> {
    let local = address(local);
    client(id, ClientSource::Remote { peer: peer(id), local, node: peer(0).ip(), interface: None }, local, ms(0))
}

/// A pair whose offer has the same number as its socket.
fn pair(id: u16) -> PendingClient<u16> {
    let local = address(LOCAL);
    client(id, ClientSource::Pair { peer: peer(id), local, joined: false }, local, ms(0))
        .offered(Some(id.into()), Some(id))
}

fn listener() -> Listener {
    let address = address("0.0.0.0:80");
    Listener { cookie: 1, address, only_v6: false, reuse_port: false, defer_accept: false, unsupported_option: false }
}

fn queues(listener: Listener, clients: impl IntoIterator<Item = PendingClient<u16>>) -> Queues {
    let mut queues = Queues::new();
    queues.set_listener(&listener, false);
    clients.into_iter().for_each(|client| queues.enqueue(client));
    queues
}

fn id(client: Option<PendingClient<u16>>) -> Option<u16> {
    client.map(PendingClient::into_socket)
}

fn waiting(queues: &Queues) -> Vec<u16> {
    queues.clients(PORT).map(|client| *client.socket()).collect()
}

fn wakeup_from(id: u16) -> SocketAddr {
    ([10, 0, 0, 2], id).into()
}

/// Gives a wake-up connection to each client whose turn it is, and returns those clients.
fn wake(queues: &mut Queues, now: Instant) -> Vec<u16> {
    let mut woken = Vec::new();
    while let Some(turn) = queues.next_to_wake(PORT) {
        let id = waiting(queues)[turn.index];
        let wakeup = Wakeup::new(id, wakeup_from(id), turn.to, WakeupKind::NewPort);
        queues.set_wakeup(turn, wakeup, now);
        woken.push(id);
    }
    woken
}

/// What is to be done about the first wake-up connection that is due, if it is in this `state`.
fn check(queues: &mut Queues, now: Instant, state: WakeupState) -> String {
    match queues.check_next(PORT, &mut 0, now, |_| OfferState::Confirmed, |_| state) {
        None => "not due".into(),
        Some(Action::Nothing) => "nothing".into(),
        Some(Action::SendUrgent(wakeup)) => format!("urgent {}", wakeup.socket()),
        Some(Action::Reset(wakeup)) => format!("reset {}", wakeup.socket()),
        Some(Action::Dismiss(client, _)) => format!("dismiss {}", client.socket()),
        Some(Action::Relay(client, _, reason)) => format!("relay {} {reason:?}", client.socket()),
    }
}

/// The clients that the crash store is offered. It has room for `room` of them.
fn store(queues: &mut Queues, now: Instant, offers: OfferState, room: usize) -> Vec<u16> {
    let mut offered = Vec::new();
    let store = |client: &mut PendingClient<u16>| {
        offered.push(*client.socket());
        offered.len() <= room
    };
    queues.store_overdue(now, |_| offers, store);
    offered
}

#[test]
fn clients_are_taken_in_order_and_one_that_is_put_back_goes_first() {
    let mut queues = queues(listener(), [1, 2, 3].map(|id| remote(id, LOCAL)));
    let first = queues.take_direct(&listener(), 0, || false).unwrap();
    assert_eq!(id(queues.take_direct(&listener(), 0, || false)), Some(2));
    queues.requeue(first);
    assert_eq!(waiting(&queues), [1, 3]);
}

#[test]
fn a_client_goes_directly_only_to_a_listener_that_is_sure_to_get_it() {
    let taken = |listener| id(queues(listener, [remote(1, LOCAL)]).take_direct(&listener, 0, || false));
    assert_eq!(taken(Listener { address: address("[::]:80"), ..listener() }), Some(1));
    assert_eq!(taken(Listener { address: address("[::]:80"), only_v6: true, ..listener() }), None);
    assert_eq!(taken(Listener { address: address("10.0.0.3:80"), ..listener() }), None);
    assert_eq!(taken(Listener { reuse_port: true, ..listener() }), None);
    assert_eq!(taken(Listener { unsupported_option: true, ..listener() }), None);
    assert_eq!(id(queues(listener(), [pair(1)]).take_direct(&listener(), 1, || true)), None);
}

#[test]
fn each_address_has_one_wakeup_at_a_time() {
    let mut queues = queues(listener(), [remote(1, LOCAL), remote(2, LOCAL), remote(3, LOCAL_V6)]);
    assert_eq!(wake(&mut queues, ms(0)), [1, 3]);
    assert!(queues.has_client_for(address(LOCAL)) && !queues.has_client_for(address(LOCAL_V6)));
    assert_eq!(id(queues.take_woken(PORT, wakeup_from(2), |_| true)), None);
    assert_eq!(id(queues.take_woken(PORT, wakeup_from(1), |_| true)), Some(1));
    assert_eq!(wake(&mut queues, ms(0)), [2]);
}

#[test]
fn a_published_port_admits_one_client_or_32_if_it_is_shared() {
    for (reuse_port, room) in [(false, 1), (true, 32)] {
        let mut queues = queues(Listener { reuse_port, ..listener() }, [pair(100)]);
        for id in 0..room {
            assert!(queues.has_room_for_published(PORT));
            queues.enqueue(published(id, ms(0)));
        }
        assert!(!queues.has_room_for_published(PORT));
        assert_eq!(queues.next_to_wake(PORT).unwrap().new_port, reuse_port);
        assert_eq!(wake(&mut queues, ms(0)).len(), usize::from(room));
    }
}

#[test]
fn clients_from_other_hosts_are_bounded_for_each_port_and_for_all() {
    let mut queues = queues(listener(), (0..4095).map(|id| remote(id, LOCAL)));
    assert!(queues.has_room_for_remote(PORT));
    queues.enqueue(remote(0, LOCAL));
    assert!(!queues.has_room_for_remote(PORT) && queues.has_room_for_remote(81));
    (0..4096).for_each(|id| queues.enqueue(remote(id, "10.0.0.2:81")));
    assert!(!queues.has_room_for_remote(82));
}

#[test]
fn a_wakeup_stays_in_the_backlog_only_while_more_clients_are_to_come() {
    let taken = |clients: u16, queued, host_has_more| {
        let mut queues = queues(listener(), (1..=clients).map(|id| remote(id, LOCAL)));
        wake(&mut queues, ms(0));
        id(queues.take_direct(&listener(), queued, || host_has_more))
    };
    assert_eq!(
        [taken(1, 1, false), taken(1, 1, true), taken(2, 1, false), taken(2, 2, true)],
        [None, Some(1), Some(1), None]
    );
}

#[test]
fn a_reused_wakeup_that_nobody_accepts_is_replaced() {
    let mut queues = queues(listener(), [remote(1, LOCAL), remote(2, LOCAL)]);
    wake(&mut queues, ms(0));
    let wakeup = queues.take_direct(&listener(), 1, || false).unwrap().take_wakeup().unwrap();
    assert!(queues.reuse_wakeup(PORT, wakeup, ms(5)).is_none());
    assert!(queues.next_to_wake(PORT).is_none());
    assert_eq!(check(&mut queues, ms(14), WakeupState::Waiting), "not due");
    assert_eq!(check(&mut queues, ms(15), WakeupState::Waiting), "reset 1");
    assert_eq!(wake(&mut queues, ms(15)), [2]);
    let wakeup = queues.take_woken(PORT, wakeup_from(2), |_| true).unwrap().take_wakeup().unwrap();
    assert!(queues.reuse_wakeup(PORT, wakeup, ms(16)).is_some());
}

#[test]
fn checks_of_a_waiting_wakeup_back_off_to_250_ms() {
    let mut queues = queues(listener(), [published(1, ms(0))]);
    wake(&mut queues, ms(0));
    store(&mut queues, ms(3), OfferState::Open, 1);
    for due in [10, 20, 40, 80, 160, 320, 570, 820, 1070, 1320] {
        assert_eq!(queues.deadline(), Some(ms(due)));
        assert_eq!(check(&mut queues, ms(due - 1), WakeupState::Waiting), "not due");
        assert_eq!(check(&mut queues, ms(due), WakeupState::Waiting), "nothing");
    }
}

#[test]
fn the_state_of_a_wakeup_decides_what_becomes_of_its_client() {
    use WakeupState::{Accepted, Deferred, Refused, Reset, Waiting};
    for (state, for_published, for_pair) in [
        (Waiting, "nothing", "nothing"),
        (Deferred, "urgent 1", "urgent 1"),
        (Accepted, "relay 1 Unsupervised", "relay 1 Unsupervised"),
        (Refused, "dismiss 1", "dismiss 1"),
        (Reset, "reset 1", "dismiss 1"),
    ] {
        for (client, expected) in [(published(1, ms(0)), for_published), (pair(1), for_pair)] {
            let mut queues = queues(listener(), [client]);
            wake(&mut queues, ms(0));
            assert_eq!(check(&mut queues, ms(10), state), expected);
            assert_eq!(queues.has_clients(PORT), !expected.starts_with("relay") && !expected.starts_with("dismiss"));
        }
    }
}

#[test]
fn a_full_shared_port_relays_a_client_after_a_second() {
    let after = |clients: u16, now| {
        let mut queues =
            queues(Listener { reuse_port: true, ..listener() }, (0..clients).map(|id| published(id, ms(0))));
        wake(&mut queues, ms(0));
        check(&mut queues, now, WakeupState::Waiting)
    };
    assert_eq!(
        [after(32, ms(1000)), after(31, ms(1001)), after(32, ms(1001))],
        ["nothing", "nothing", "relay 0 Limit"]
    );
}

#[test]
fn a_deferring_listener_gets_a_byte_and_an_unknown_one_a_check_at_once() {
    for (defer_accept, at_listen, urgent, due) in
        [(false, false, false, 10), (true, false, true, 10), (true, true, false, 0)]
    {
        let mut queues = queues(listener(), [published(1, ms(0))]);
        queues.set_listener(&Listener { defer_accept, ..listener() }, at_listen);
        let turn = queues.next_to_wake(PORT).unwrap();
        assert_eq!(turn.new_port, at_listen);
        let wakeup = Wakeup::new(1, wakeup_from(1), turn.to, WakeupKind::NewPort);
        assert_eq!(queues.set_wakeup(turn, wakeup, ms(0)).is_some(), urgent);
        assert_eq!(queues.clients(PORT).next().unwrap().next_check(), Some(ms(due)));
    }
}

#[test]
fn a_diversion_ends_after_ten_seconds_or_with_a_new_listener_or_mode() {
    let diverted = || {
        let mut queues = Queues::new();
        queues.divert(PORT, Reason::Unsupervised, ms(0));
        queues
    };
    assert_eq!(diverted().diversion(PORT, || ms(9_999)), Some(Reason::Unsupervised));
    assert_eq!(diverted().diversion(PORT, || ms(10_000)), None);
    for end in [|queues: &mut Queues| queues.forget_listener(PORT, ms(1)), Queues::end_diversions] {
        let mut queues = diverted();
        end(&mut queues);
        assert_eq!(queues.diversion(PORT, || unreachable!()), None);
    }
}

#[test]
fn a_new_listener_has_the_old_wakeups_checked_at_once() {
    let mut queues = queues(listener(), [published(1, ms(0))]);
    wake(&mut queues, ms(0));
    queues.forget_listener(PORT, ms(1));
    assert_eq!(check(&mut queues, ms(1), WakeupState::Reset), "reset 1");
    assert_eq!(wake(&mut queues, ms(1)), [1]);
}

#[test]
fn a_withdrawn_pair_is_dropped_wherever_it_is_noticed() {
    let mut queues = queues(listener(), [1, 2, 3, 4].map(pair));
    assert_eq!(id(queues.take_woken(PORT, peer(1), |_| false)), None);
    queues.check_next(PORT, &mut 0, ms(10), |_| OfferState::Closed, |_| unreachable!());
    let state = |offer| if offer == 3 { OfferState::Closed } else { OfferState::Open };
    queues.update_offers(PORT, ms(10), state, |_| unreachable!());
    queues.check_next(PORT, &mut 0, ms(10), state, |_| unreachable!());
    assert_eq!(waiting(&queues), [4]);
    assert_eq!(queues.take_woken(PORT, peer(4), |offer| offer == 4).unwrap().offer(), None);
}

#[test]
fn a_confirmed_pair_gets_past_a_deferring_listener() {
    let mut queues = queues(Listener { defer_accept: true, ..listener() }, [1, 2].map(pair));
    let state = |offer| if offer == 2 { OfferState::Confirmed } else { OfferState::Open };
    let mut urgent = Vec::new();
    queues.update_offers(PORT, ms(1), state, |wakeup| urgent.push(*wakeup.socket()));
    assert_eq!(urgent, [2]);
    queues.set_listener(&listener(), true);
    queues.update_offers(PORT, ms(2), state, |_| unreachable!());
    assert_eq!(check(&mut queues, ms(2), WakeupState::Deferred), "urgent 2");
}

#[test]
fn a_client_is_stored_after_3_ms_and_a_full_store_is_tried_again_later() {
    let mut queues = queues(listener(), [published(1, ms(0)), published(2, ms(2))]);
    assert_eq!(queues.deadline(), Some(ms(3)));
    assert!(store(&mut queues, ms(2), OfferState::Open, 9).is_empty());
    assert_eq!(store(&mut queues, ms(3), OfferState::Open, 9), [1]);
    assert_eq!(queues.deadline(), Some(ms(5)));
    assert_eq!(store(&mut queues, ms(5), OfferState::Open, 0).len(), 1);
    assert_eq!(queues.deadline(), Some(ms(105)));
}

#[test]
fn a_pair_is_stored_only_once_it_is_confirmed() {
    let mut queues = queues(listener(), [pair(1)]);
    assert!(store(&mut queues, ms(3), OfferState::Open, 1).is_empty());
    assert_eq!(store(&mut queues, ms(5), OfferState::Confirmed, 1), [1]);
}

#[test]
fn an_idle_port_sets_no_deadline() {
    let mut queues = queues(listener(), [published(1, ms(0))]);
    queues.take_direct(&listener(), 0, || false).unwrap();
    queues.deactivate_idle(|_| true);
    assert_eq!(queues.active_ports().collect::<Vec<_>>(), [PORT]);
    queues.deactivate_idle(|_| false);
    assert_eq!((queues.active_ports().count(), queues.deadline()), (0, None));
}

#[test]
fn extracting_some_clients_keeps_the_order_of_the_rest() {
    let mut queues = queues(listener(), [1, 2, 3].map(|id| remote(id, LOCAL)));
    let failed = queues.extract(|client| if *client.socket() == 2 { Err("no route") } else { Ok(()) });
    assert!(matches!(&failed[..], [(client, "no route")] if *client.socket() == 2));
    assert_eq!(waiting(&queues), [1, 3]);
}

#[test]
fn only_queues_that_are_empty_and_unpublished_are_forgotten() {
    let mut queues = queues(listener(), [published(1, ms(0))]);
    queues.publish(81);
    (81..5000).for_each(|port| queues.divert(port, Reason::Unsupervised, ms(0)));
    assert!(queues.queues.len() < 1100 && queues.has_clients(PORT));
    assert_eq!([81, 82].map(|port| queues.diversion(port, || ms(1)).is_some()), [true, false]);
    queues.unpublish_all();
    (5000..9000).for_each(|port| queues.divert(port, Reason::Unsupervised, ms(0)));
    assert_eq!([PORT, 81].map(|port| queues.queues.contains_key(&port)), [true, false]);
}
