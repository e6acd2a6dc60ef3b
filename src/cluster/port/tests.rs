use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::mpsc;

use super::replay::UsedTickets;
use super::*;
use crate::shared::peers::Peer;
use crate::shared::peers::node::Health;
use crate::shared::peers::node::tests::node;
use crate::shared::peers::ticket::{Key, NO_ADDRESS, ProbeReply, Purpose, Serial, Signer, Ticket};

const PING: Ticket = Ticket {
    purpose: Purpose::Ping,
    sender: Id(1),
    receiver: Id(2),
    boot: 3,
    serial: Serial { run: 1, count: 0 },
    client: NO_ADDRESS,
    server: NO_ADDRESS,
    container: None,
};

struct Fixture {
    port: NodePort,
    notices: mpsc::Receiver<Ticket>,
    _directory: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let (directory, (sender, notices)) = (tempfile::tempdir().unwrap(), mpsc::channel(4));
        let signer = Some(Arc::new(Signer::new(Id(2), 1, vec![Key::new("ours")])));
        let senders = [(Id(1), Arc::new(Peer::new(Id(1), node(1), Health::Up)))].into();
        let config = Arc::new(Mutex::new(Arc::new(HandlerConfig { signer, senders, ..HandlerConfig::default() })));
        let handler = TicketHandler::new(Id(2), 3, config, UsedTickets::new(directory.path().into()), sender);
        Self {
            port: NodePort::serve(&Default::default(), listen_at(0).unwrap(), handler).unwrap(),
            notices,
            _directory: directory,
        }
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number().unwrap())).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    fn ask(&self, ticket: Ticket, secret: &str) -> Option<ProbeReply> {
        answer(self.send(&ticket.sign(&Key::new(secret))))
    }
}

/// `None` for a reset.
fn answer(mut stream: TcpStream) -> Option<ProbeReply> {
    let mut byte = [0];
    match stream.read_exact(&mut byte) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => None,
        read => read.map(|()| ProbeReply::from_byte(byte[0]).unwrap()).map(Some).unwrap(),
    }
}

#[test]
fn only_an_unused_ticket_for_this_node_and_boot_is_answered() {
    let fixture = Fixture::new();
    assert_eq!(answer(fixture.send(b"GET / HTTP/1.0\r\n\r\n")), None);
    assert_eq!(fixture.ask(PING, "theirs"), None);
    assert_eq!(fixture.ask(Ticket { receiver: Id(9), ..PING }, "ours"), None);
    assert_eq!(fixture.ask(Ticket { sender: Id(9), ..PING }, "ours"), None);
    assert_eq!(fixture.ask(Ticket { boot: 2, ..PING }, "ours"), None);
    assert_eq!([fixture.ask(PING, "ours"), fixture.ask(PING, "ours")], [Some(ProbeReply::Open), None]);
}

#[test]
fn a_sender_that_is_out_of_date_is_told_so_or_reported() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.ask(Ticket { purpose: Purpose::Probe, ..PING }, "ours"), Some(ProbeReply::NoContainer));
    let client = ([10, 90, 1, 2], 0).into();
    let connect = Ticket { purpose: Purpose::Connect, client, serial: Serial { run: 1, count: 1 }, ..PING };
    assert_eq!(fixture.ask(connect, "ours"), None);
    assert_eq!(fixture.notices.try_recv(), Ok(connect));
    let before_the_boot = Ticket { boot: 2, ..connect };
    assert_eq!(fixture.ask(before_the_boot, "ours"), None);
    assert_eq!(fixture.notices.try_recv(), Ok(before_the_boot));
}

#[test]
fn slow_clients_push_out_the_oldest_and_hold_nobody_up() {
    let (fixture, bytes) = (Fixture::new(), PING.sign(&Key::new("ours")));
    let mut slow: Vec<_> = (0..300).map(|_| fixture.send(&bytes[..10])).collect();
    assert_eq!(answer(slow.remove(0)), None);
    let mut last = fixture.send(&bytes[..10]);
    last.write_all(&bytes[10..]).unwrap();
    assert_eq!(answer(last), Some(ProbeReply::Open));
}
