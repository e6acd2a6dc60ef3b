use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use bypassd_sys::tcp::{self, tcp_socket};

use super::*;

fn at(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn listener(address: &str, only_v6: bool) -> Listener {
    Listener { address: at(address), only_v6, deferring: false, takes_pairs: true }
}

#[test]
fn a_client_goes_to_the_inbox_then_to_the_vault_then_nowhere() {
    let directory = Directory::default();
    let (inbox_owner, socket) = (InboxOwner::new(&directory, "remote", None).unwrap(), tcp_socket(false).unwrap());
    let (inbox, crash_store) = inbox_owner.inbox_handle().open().unwrap();
    let (peer, local) = (at("10.90.1.2:4000"), at("10.90.2.2:80"));
    let deliver = || InboxSender::new(&directory).unwrap().deliver("remote", socket.as_fd(), peer, local);
    deliver().unwrap();
    inbox.seal();
    deliver().unwrap();
    for mut messages in [std::iter::from_fn(|| inbox.receive()).collect::<Vec<_>>(), crash_store.leftovers().collect()]
    {
        let (message, sockets) = messages.pop().unwrap();
        assert_eq!(message, Some(InboxMessage::Remote { peer, local }));
        assert_eq!(tcp::cookie(&sockets[0]).unwrap(), tcp::cookie(&socket).unwrap());
        assert!(messages.is_empty());
    }
    drop(inbox_owner);
    assert_eq!(deliver().unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_queue_is_bounded_and_takes_nothing_from_strangers() {
    let queue = Queue::new().unwrap();
    let name = UnixDatagram::from(queue.as_fd().try_clone_to_owned().unwrap()).local_addr().unwrap();
    let sent = UnixDatagram::unbound().unwrap().send_to_addr(b"{}", &name);
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::PermissionDenied);
    let held = (0..10_000).take_while(|&port| queue.send(&InboxMessage::Decided { port }, &[]).is_ok()).count();
    assert!((200..1024).contains(&held), "{held}");
}

#[test]
fn a_neighbour_is_found_by_the_listener_that_the_kernel_would_pick() {
    let directory = Directory::default();
    let inbox_owner = InboxOwner::new(&directory, "found", None).unwrap();
    let inbox_handle = inbox_owner.inbox_handle();
    inbox_handle.advertise(7, &["10.1.0.2", "fd01::2"].map(|address| ("net".into(), address.parse().unwrap())));
    let families =
        || ["10.1.0.2:80", "[fd01::2]:80"].map(|to| directory.neighbour("net", at(to)).map(|found| found.ipv6));
    assert_eq!(families(), [None, None]);
    inbox_handle.note(listener("0.0.0.0:80", false), true);
    assert_eq!(families(), [Some(false), None]);
    inbox_handle.note(listener("[::]:80", true), true);
    assert_eq!(families(), [Some(false), Some(true)]);
    inbox_handle.note(listener("[::]:80", false), true);
    assert_eq!(families(), [Some(true), Some(true)]);
    assert!(directory.neighbour("other", at("10.1.0.2:80")).is_none());
    drop(inbox_owner);
    assert_eq!(families(), [None, None]);
}

#[test]
fn an_offer_is_either_claimed_or_withdrawn() {
    let directory = Directory::default();
    let (inbox_owner, socket) = (InboxOwner::new(&directory, "offers", None).unwrap(), tcp_socket(false).unwrap());
    let (inbox_handle, local) = (inbox_owner.inbox_handle(), at("10.2.0.2:80"));
    inbox_handle.advertise(7, &[("net".into(), local.ip())]);
    inbox_handle.note(listener("0.0.0.0:80", false), true);
    let (inbox, to) = (inbox_handle.open().unwrap().0, directory.neighbour("net", local).unwrap());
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
            panic!("no letter")
        };
        (offer.unwrap(), number)
    };
    let (claimed, number) = offer();
    assert!(inbox_handle.settle(number) && !claimed.withdraw());
    let (confirmed, number) = offer();
    confirmed.confirm();
    assert_eq!(inbox_handle.decision(number), Decision::Confirmed);
    let (withdrawn, number) = offer();
    assert!(withdrawn.withdraw() && !inbox_handle.settle(number));
}

#[test]
fn a_vault_leaves_the_next_daemon_exactly_those_who_still_wait() {
    let directory = Directory::default();
    let inbox_owner = InboxOwner::new(&directory, "vault", None).unwrap();
    let open = || inbox_owner.inbox_handle().open().unwrap().1;
    let (crash_store, sockets) = (open(), [(); 5].map(|()| tcp_socket(false).unwrap()));
    let put = |port: u16| crash_store.put(&InboxMessage::Decided { port }, &[sockets[usize::from(port)].as_fd()]);
    let mut deposits = [0, 1, 2, 3, 4].map(put);
    for leaving in [2, 0, 4] {
        drop(deposits[leaving].take().unwrap());
    }
    crash_store.close();
    drop(deposits);
    let left: Vec<_> = open().leftovers().map(|(message, held)| (message, tcp::cookie(&held[0]).unwrap())).collect();
    let expected =
        |port: u16| (Some(InboxMessage::Decided { port }), tcp::cookie(&sockets[usize::from(port)]).unwrap());
    assert!(left.len() == 2 && left.contains(&expected(1)) && left.contains(&expected(3)), "{left:?}");
}
