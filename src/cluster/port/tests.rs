use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::mpsc;

use super::*;
use crate::cluster::replay::Used;
use crate::shared::peers::table::NOWHERE;
use crate::shared::peers::ticket::{Key, Probed, Purpose, Serial, Ticket};

const PING: Ticket = Ticket {
    purpose: Purpose::Ping,
    sender: Id(1),
    receiver: Id(2),
    boot: 3,
    serial: Serial { run: 1, count: 0 },
    client: NOWHERE,
    server: NOWHERE,
    container: None,
};

struct Rig {
    port: NodePort,
    notices: mpsc::Receiver<Ticket>,
    _notes: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (notes, (sender, notices)) = (tempfile::tempdir().unwrap(), mpsc::channel(4));
        let roster = Arc::new(Mutex::new(Arc::new(Roster { keys: vec![Key::new("ours")], ..Roster::default() })));
        let desk = TicketHandler { id: Id(2), boot: 3, roster, used: Used::new(notes.path().into()), notices: sender };
        Self {
            port: NodePort::serve(&Default::default(), listen_at(0).unwrap(), desk).unwrap(),
            notices,
            _notes: notes,
        }
    }

    fn send(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number().unwrap())).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    fn ask(&self, ticket: Ticket, secret: &str) -> Option<Probed> {
        answer(self.send(&ticket.seal(&Key::new(secret))))
    }
}

/// `None` for a reset.
fn answer(mut stream: TcpStream) -> Option<Probed> {
    let mut byte = [0];
    match stream.read_exact(&mut byte) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionReset => None,
        read => read.map(|()| Probed::from_byte(byte[0]).unwrap()).map(Some).unwrap(),
    }
}

#[test]
fn only_an_unused_ticket_for_this_node_and_boot_is_answered() {
    let rig = Rig::new();
    assert_eq!(answer(rig.send(b"GET / HTTP/1.0\r\n\r\n")), None);
    assert_eq!(rig.ask(PING, "theirs"), None);
    assert_eq!(rig.ask(Ticket { receiver: Id(9), ..PING }, "ours"), None);
    assert_eq!(rig.ask(Ticket { boot: 2, ..PING }, "ours"), None);
    assert_eq!([rig.ask(PING, "ours"), rig.ask(PING, "ours")], [Some(Probed::Open), None]);
}

#[test]
fn a_sender_that_is_out_of_date_is_told_so_or_reported() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(Ticket { purpose: Purpose::Probe, ..PING }, "ours"), Some(Probed::NoContainer));
    let connect = Ticket { purpose: Purpose::Connect, serial: Serial { run: 1, count: 1 }, ..PING };
    assert_eq!(rig.ask(connect, "ours"), None);
    assert_eq!(rig.notices.try_recv(), Ok(connect));
    let before_the_boot = Ticket { boot: 2, ..connect };
    assert_eq!(rig.ask(before_the_boot, "ours"), None);
    assert_eq!(rig.notices.try_recv(), Ok(before_the_boot));
}

#[test]
fn slow_callers_push_out_the_oldest_and_hold_nobody_up() {
    let (rig, bytes) = (Rig::new(), PING.seal(&Key::new("ours")));
    let mut slow: Vec<_> = (0..300).map(|_| rig.send(&bytes[..10])).collect();
    assert_eq!(answer(slow.remove(0)), None);
    let mut last = rig.send(&bytes[..10]);
    last.write_all(&bytes[10..]).unwrap();
    assert_eq!(answer(last), Some(Probed::Open));
}
