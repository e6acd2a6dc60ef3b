use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use bypassd_sys::tcp::{self, tcp_socket};

use super::*;

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn listener(address: &str, only_v6: bool) -> PairListener {
    PairListener { address: at(address), only_v6, may_defer: false, takes_pairs: true }
}

fn recovered(crash_store: &CrashStore) -> Vec<(Option<InboxMessage>, Vec<OwnedFd>)> {
    std::iter::from_fn(|| crash_store.recover()).collect()
}

#[test]
fn a_native_client_keeps_its_stored_name() {
    let stored = r#"{"returned":{"peer":"10.0.0.2:9","listener":7}}"#;
    assert_eq!(serde_json::to_string(&InboxMessage::Native { peer: at("10.0.0.2:9"), listener: 7 }).unwrap(), stored);
}

#[test]
fn a_client_goes_to_the_inbox_then_to_the_crash_store_then_nowhere() {
    let directory = Directory::default();
    let (owner, socket) = (InboxOwner::new(&directory, "remote", None).unwrap(), tcp_socket(false).unwrap());
    let (inbox, crash_store) = owner.inbox_handle().open().unwrap();
    let (peer, local) = (at("10.90.1.2:4000"), at("10.90.2.2:80"));
    let deliver = || InboxSender::new(&directory).unwrap().deliver("remote", socket.as_fd(), peer, local);
    deliver().unwrap();
    inbox.shut_down();
    deliver().unwrap();
    for mut messages in [std::iter::from_fn(|| inbox.receive()).collect::<Vec<_>>(), recovered(&crash_store)] {
        let (message, sockets) = messages.pop().unwrap();
        assert_eq!(message, Some(InboxMessage::Remote { peer, local }));
        assert_eq!(tcp::cookie(&sockets[0]).unwrap(), tcp::cookie(&socket).unwrap());
        assert!(messages.is_empty());
    }
    drop(owner);
    assert_eq!(deliver().unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_queue_is_bounded_and_takes_nothing_from_other_sockets() {
    let queue = MessageQueue::new().unwrap();
    let name = UnixDatagram::from(queue.as_fd().try_clone_to_owned().unwrap()).local_addr().unwrap();
    let sent = UnixDatagram::unbound().unwrap().send_to_addr(b"{}", &name);
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::PermissionDenied);
    let held = (0..10_000).take_while(|&port| queue.send(&InboxMessage::Decided { port }, &[]).is_ok()).count();
    assert!((200..1024).contains(&held), "{held}");
}

#[test]
fn a_neighbour_is_found_by_the_listener_that_the_kernel_would_pick() {
    let directory = Directory::default();
    let owner = InboxOwner::new(&directory, "found", None).unwrap();
    let handle = owner.inbox_handle();
    handle.advertise(7, &["10.1.0.2", "fd01::2"].map(|address| ("net".into(), address.parse().unwrap())));
    let families =
        || ["10.1.0.2:80", "[fd01::2]:80"].map(|to| directory.neighbour("net", at(to)).map(|found| found.ipv6));
    assert_eq!(families(), [None, None]);
    handle.add_listener(listener("0.0.0.0:80", false), true);
    assert_eq!(families(), [Some(false), None]);
    handle.add_listener(listener("[::]:80", true), true);
    assert_eq!(families(), [Some(false), Some(true)]);
    handle.add_listener(listener("[::]:80", false), true);
    assert_eq!(families(), [Some(true), Some(true)]);
    assert!(directory.neighbour("other", at("10.1.0.2:80")).is_none());
    drop(owner);
    assert_eq!(families(), [None, None]);
}

#[test]
fn an_offer_is_either_claimed_or_withdrawn() {
    let directory = Directory::default();
    let (owner, socket) = (InboxOwner::new(&directory, "offers", None).unwrap(), tcp_socket(false).unwrap());
    let (handle, local) = (owner.inbox_handle(), at("10.2.0.2:80"));
    handle.advertise(7, &[("net".into(), local.ip())]);
    handle.add_listener(listener("0.0.0.0:80", false), true);
    let (inbox, to) = (handle.open().unwrap().0, directory.neighbour("net", local).unwrap());
    let offer = || {
        let offer = InboxSender::new(&directory).unwrap().offer(
            &to,
            socket.as_fd(),
            socket.as_fd(),
            at("10.2.0.3:9"),
            local,
            false,
        );
        let Some((Some(InboxMessage::Pair { offer: Some(number), .. }), _)) = inbox.receive() else {
            panic!("no message")
        };
        (offer.unwrap(), number)
    };
    let (claimed, number) = offer();
    assert!(handle.close_offer(number) && !claimed.withdraw());
    let (confirmed, number) = offer();
    confirmed.confirm();
    assert_eq!(handle.offer_state(number), OfferState::Confirmed);
    let (withdrawn, number) = offer();
    assert!(withdrawn.withdraw() && !handle.close_offer(number));
}

#[test]
fn a_crash_store_leaves_the_next_daemon_exactly_those_who_still_wait() {
    let directory = Directory::default();
    let owner = InboxOwner::new(&directory, "store", None).unwrap();
    let open = || owner.inbox_handle().open().unwrap().1;
    let (crash_store, sockets) = (open(), [(); 5].map(|()| tcp_socket(false).unwrap()));
    let put = |port: u16| crash_store.put(&InboxMessage::Decided { port }, &[sockets[usize::from(port)].as_fd()]);
    let mut stored = [0, 1, 2, 3, 4].map(put);
    for leaving in [2, 0, 4] {
        drop(stored[leaving].take().unwrap());
    }
    crash_store.freeze();
    drop(stored);
    let left: Vec<_> =
        recovered(&open()).into_iter().map(|(message, held)| (message, tcp::cookie(&held[0]).unwrap())).collect();
    let expected =
        |port: u16| (Some(InboxMessage::Decided { port }), tcp::cookie(&sockets[usize::from(port)]).unwrap());
    assert!(left.len() == 2 && left.contains(&expected(1)) && left.contains(&expected(3)), "{left:?}");
}
