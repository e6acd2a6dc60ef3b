use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use bypassd_ipc::protocol::Mapping;

use super::*;
use crate::bind::{self, Transport};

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

struct Rig {
    forwarder: Forwarder,
    server: UdpSocket,
    port: u16,
}

impl Rig {
    fn new(limits: Limits) -> Self {
        let server = socket("127.0.0.1", 0);
        let container_port = server.local_addr().unwrap().port();
        let mapping = Mapping { host: (Ipv4Addr::UNSPECIFIED, 0).into(), container_port };
        let ports = bind::open(Transport::Udp, &[mapping]).unwrap();
        let port = ports[0].socket.local_addr().unwrap().as_socket().unwrap().port();
        Self { forwarder: Forwarder::start(ports, Some(Ipv4Addr::LOCALHOST.into()), limits).unwrap(), server, port }
    }

    /// Being connected, it hears only replies that come from `host`.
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
    let rig = Rig::new(Limits::default());
    for host in ["127.0.0.1", "127.0.0.9", "::1"] {
        let client = rig.client(host);
        let flows = [0, 1, 1500, 65507].map(|size| rig.echo(&client, &vec![size as u8; size]));
        assert_eq!(flows, [flows[0]; 4]);
    }
}

#[test]
fn a_broadcast_is_answered() {
    let rig = Rig::new(Limits::default());
    let client = socket("127.0.0.1", 0);
    client.set_broadcast(true).unwrap();
    client.send_to(b"anyone?", ("127.255.255.255", rig.port)).unwrap();
    rig.server.send_to(b"here", receive(&rig.server).1).unwrap();
    assert_eq!(receive(&client).0, b"here");
}

#[test]
fn each_client_gets_its_own_replies() {
    let rig = Rig::new(Limits::default());
    let clients = [rig.client("127.0.0.1"), rig.client("127.0.0.1")];
    let flows = clients.each_ref().map(|client| rig.echo(client, b"hello"));
    for index in [1, 0] {
        rig.server.send_to(&[index as u8], flows[index]).unwrap();
    }
    assert_eq!(clients.map(|client| receive(&client).0), [[0], [1]]);
}

#[test]
fn a_client_follows_the_container_to_a_new_address() {
    let rig = Rig::new(Limits::default());
    let client = rig.client("127.0.0.1");
    rig.echo(&client, b"before");
    let moved = socket("127.0.0.2", rig.server.local_addr().unwrap().port());
    rig.forwarder.retarget(Some(moved.local_addr().unwrap().ip()));
    Rig { server: moved, ..rig }.echo(&client, b"after");
}

#[test]
fn a_full_table_forgets_the_quietest_client() {
    let rig = Rig::new(Limits { flows: 4, ..Limits::default() });
    let regular = rig.client("127.0.0.1");
    let kept = rig.echo(&regular, b"first");
    let passers: Vec<_> = (0..20).map(|_| rig.client("127.0.0.1")).collect();
    let visit = |passer| {
        assert_eq!(rig.echo(&regular, b"again"), kept);
        rig.echo(passer, b"once")
    };
    let flows: Vec<_> = passers.iter().map(visit).collect();
    // Not exact, as the kernel may have given a freed port to someone else.
    assert!((3..10).contains(&flows.into_iter().filter(|&flow| is_open(flow)).count()));
}

#[test]
fn an_idle_flow_is_closed_and_its_client_can_come_back() {
    let rig = Rig::new(Limits { idle: Duration::from_secs(1), ..Limits::default() });
    let client = rig.client("127.0.0.1");
    let (flow, deadline) = (rig.echo(&client, b"hello"), Instant::now() + TIMEOUT);
    while is_open(flow) {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(10));
    }
    rig.echo(&client, b"again");
}

#[test]
fn dropping_the_forwarder_frees_the_port() {
    let Rig { forwarder, port, .. } = Rig::new(Limits::default());
    let address = (Ipv4Addr::LOCALHOST, port).into();
    assert!(is_open(address));
    drop(forwarder);
    assert!(!is_open(address));
}

#[test]
fn a_burst_arrives_as_it_was_sent_in_both_directions() {
    let rig = Rig::new(Limits::default());
    let burst: Vec<_> = (0..40).map(|index| vec![index; if index % 16 == 9 { 30 } else { 100 }]).collect();
    for host in ["127.0.0.9", "::1"] {
        let client = rig.client(host);
        let flow = rig.echo(&client, b"hello");
        for (from, address, to) in [(&client, client.peer_addr().unwrap(), &rig.server), (&rig.server, flow, &client)] {
            // Holding this stalls the forwarder on the way in, so that datagrams queue up.
            let stall = rig.forwarder.target.lock().unwrap();
            burst.iter().for_each(|bytes| assert_eq!(from.send_to(bytes, address).unwrap(), bytes.len()));
            drop(stall);
            assert_eq!(burst.iter().map(|_| receive(to).0).collect::<Vec<_>>(), burst);
        }
    }
}
