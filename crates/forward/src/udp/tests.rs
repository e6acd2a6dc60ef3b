use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use bypassd_core::ports::{Mapping, PublishedPort};
use bypassd_ipc::protocol::FromHelper;

use super::*;
use crate::bind;
use crate::dial::Fixed;

const TIMEOUT: Duration = Duration::from_secs(30);

fn socket(address: &str, port: u16) -> UdpSocket {
    let socket = UdpSocket::bind((address, port)).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

fn receive(socket: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut bytes = vec![0; 1 << 16];
    let (size, from) = socket.recv_from(&mut bytes).unwrap();
    (bytes[..size].to_vec(), from)
}

struct Fixture {
    forwarder: Forwarder,
    dial: Arc<Mutex<Fixed>>,
    tally: Arc<Tally>,
    server: UdpSocket,
    port: u16,
}

impl Fixture {
    fn new(limits: Limits) -> Self {
        let server = socket("127.0.0.1", 0);
        let container_port = server.local_addr().unwrap().port();
        let mapping = Mapping { host: (Ipv4Addr::UNSPECIFIED, 0).into(), container_port };
        let opened = bind::open(&[PublishedPort { transport: Transport::Udp, mapping }], false).unwrap().remove(0);
        let (dial, tally) = (Arc::new(Mutex::new(Fixed(Ipv4Addr::LOCALHOST.into()))), Tally::new().unwrap());
        let forwarder = Forwarder::start(dial.clone(), Arc::clone(&tally), limits).unwrap();
        let port = opened.published.mapping.host.port();
        forwarder.open(opened).unwrap();
        Self { forwarder, dial, tally, server, port }
    }

    /// A connected socket, which receives only replies that come from `host`.
    fn client(&self, host: &str) -> UdpSocket {
        let client = socket(if host.contains(':') { "::1" } else { "127.0.0.1" }, 0);
        client.connect((host, self.port)).unwrap();
        client
    }

    /// Echoes one datagram, and returns the address that the server saw.
    fn echo(&self, client: &UdpSocket, bytes: &[u8]) -> SocketAddr {
        client.send(bytes).unwrap();
        let (got, flow) = receive(&self.server);
        self.server.send_to(&got, flow).unwrap();
        assert!(receive(client).0 == bytes);
        flow
    }
}

fn is_open(flow: SocketAddr) -> bool {
    UdpSocket::bind(flow).is_err()
}

#[test]
fn datagrams_of_every_size_come_back_from_the_address_that_the_client_used() {
    let fixture = Fixture::new(Limits::default());
    for host in ["127.0.0.1", "127.0.0.9", "::1"] {
        let client = fixture.client(host);
        let flows = [0, 1, 1500, 65507].map(|size| fixture.echo(&client, &vec![size as u8; size]));
        assert_eq!(flows, [flows[0]; 4]);
    }
}

#[test]
fn a_broadcast_is_answered() {
    let fixture = Fixture::new(Limits::default());
    let client = socket("127.0.0.1", 0);
    client.set_broadcast(true).unwrap();
    client.send_to(b"anyone?", ("127.255.255.255", fixture.port)).unwrap();
    fixture.server.send_to(b"here", receive(&fixture.server).1).unwrap();
    assert_eq!(receive(&client).0, b"here");
}

#[test]
fn each_client_gets_its_own_replies() {
    let fixture = Fixture::new(Limits::default());
    let clients = [fixture.client("127.0.0.1"), fixture.client("127.0.0.1")];
    let flows = clients.each_ref().map(|client| fixture.echo(client, b"hello"));
    for index in [1, 0] {
        fixture.server.send_to(&[index as u8], flows[index]).unwrap();
    }
    assert_eq!(clients.map(|client| receive(&client).0), [[0], [1]]);
}

#[test]
fn a_client_follows_the_container_to_a_new_address() {
    let fixture = Fixture::new(Limits::default());
    let client = fixture.client("127.0.0.1");
    fixture.echo(&client, b"before");
    let moved = socket("127.0.0.2", fixture.server.local_addr().unwrap().port());
    lock(&fixture.dial).0 = moved.local_addr().unwrap().ip();
    fixture.forwarder.forget_clients(|_| true);
    Fixture { server: moved, ..fixture }.echo(&client, b"after");
}

#[test]
fn a_full_table_forgets_the_quietest_client() {
    let fixture = Fixture::new(Limits { flows: 4, ..Limits::default() });
    let regular = fixture.client("127.0.0.1");
    let kept = fixture.echo(&regular, b"first");
    let one_off_clients: Vec<_> = (0..20).map(|_| fixture.client("127.0.0.1")).collect();
    let send_once = |client| {
        assert_eq!(fixture.echo(&regular, b"again"), kept);
        fixture.echo(client, b"once")
    };
    let flows: Vec<_> = one_off_clients.iter().map(send_once).collect();
    // Not exact, as the kernel may have given a freed port to someone else.
    assert!((3..10).contains(&flows.into_iter().filter(|&flow| is_open(flow)).count()));
}

#[test]
fn an_idle_flow_is_closed_and_its_client_can_come_back() {
    let fixture = Fixture::new(Limits { idle: Duration::from_secs(1), ..Limits::default() });
    let client = fixture.client("127.0.0.1");
    let (flow, deadline) = (fixture.echo(&client, b"hello"), Instant::now() + TIMEOUT);
    while is_open(flow) {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(10));
    }
    fixture.echo(&client, b"again");
}

#[test]
fn a_client_is_counted_once_and_its_bytes_to_the_end() {
    let fixture = Fixture::new(Limits::default());
    let client = fixture.client("127.0.0.1");
    [&b"one"[..], b"three"].into_iter().for_each(|bytes| _ = fixture.echo(&client, bytes));
    fixture.forwarder.close(|_| true);
    assert_eq!((fixture.tally.take_news(), fixture.tally.bytes()), (vec![FromHelper::Relayed(Reason::Udp, 1)], [8, 8]));
    assert!(!is_open((Ipv4Addr::LOCALHOST, fixture.port).into()));
}

#[test]
fn dropping_the_forwarder_frees_the_port() {
    let Fixture { forwarder, port, .. } = Fixture::new(Limits::default());
    let address = (Ipv4Addr::LOCALHOST, port).into();
    assert!(is_open(address));
    drop(forwarder);
    assert!(!is_open(address));
}

#[test]
fn a_burst_arrives_as_it_was_sent_in_both_directions() {
    let fixture = Fixture::new(Limits::default());
    let burst: Vec<_> = (0..40).map(|index| vec![index; if index % 16 == 9 { 30 } else { 100 }]).collect();
    for host in ["127.0.0.9", "::1"] {
        let client = fixture.client(host);
        let flow = fixture.echo(&client, b"hello");
        for (from, address, to) in
            [(&client, client.peer_addr().unwrap(), &fixture.server), (&fixture.server, flow, &client)]
        {
            // Holding this stalls the forwarder, so that datagrams queue up.
            let stall = lock(&fixture.forwarder.shared.state);
            burst.iter().for_each(|bytes| assert_eq!(from.send_to(bytes, address).unwrap(), bytes.len()));
            drop(stall);
            assert_eq!(burst.iter().map(|_| receive(to).0).collect::<Vec<_>>(), burst);
        }
    }
}
