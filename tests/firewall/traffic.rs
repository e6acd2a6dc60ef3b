//! Real connections between a container and its peers, through a router that stands for Podman's namespace.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use crate::namespace::Namespace;

pub(crate) const OWN: [&str; 2] = ["10.89.0.2", "fd00::2"];
pub(crate) const PEERS: [[&str; 3]; 2] =
    [["198.18.0.2", "198.18.0.130", "198.19.7.2"], ["2001:db8::2", "2001:db8::8002", "2001:db8:7::2"]];
pub(crate) const PORTS: [u16; 3] = [22, 443, 8000];
/// Only a test that is about to fail waits this long.
const TIMEOUT: Duration = Duration::from_secs(20);
/// Packets cross these links within the system call that sends them, so a connection needs one round for each step.
const MIN_ROUNDS: usize = 8;

pub(crate) struct Network {
    pub(crate) container: Namespace,
    pub(crate) podman: Namespace,
    outside: Namespace,
}

/// Every link has the same hardware address and no ARP, so that TCP depends on no other protocol.
const LINK: &str = "address 02:00:00:00:00:01";

fn configuration(link: &str, addresses: &[&str], routes: &[&str]) -> String {
    let addresses = addresses.iter().map(|address| {
        format!("address add {address} dev {link}{}\n", if address.contains(':') { " nodad" } else { "" })
    });
    let routes = routes.iter().map(|route| format!("route add {route} dev {link}\n"));
    [format!("link set {link} arp off up\n")].into_iter().chain(addresses).chain(routes).collect()
}

impl Network {
    pub(crate) fn new() -> Self {
        let [container, podman, outside] = [(); 3].map(|()| Namespace::new());
        for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            podman.enter(|| std::fs::write(format!("/proc/sys/net/{setting}"), "1")).unwrap();
        }
        let veth = |name, to: &Namespace| {
            format!("link add {name} {LINK} type veth peer name eth0 {LINK} netns {}\n", to.path())
        };
        let script = veth("podman1", &container)
            + &veth("tap0", &outside)
            + "link set lo up\n"
            + &configuration("podman1", &["10.89.0.1/24", "fd00::1/64"], &[])
            + &configuration("tap0", &["192.0.2.1/24", "2001:db8:ffff::1/64"], &["0.0.0.0/0", "::/0"]);
        podman.run("ip -batch -", &script);
        for (namespace, addresses) in [(&container, &OWN[..]), (&outside, PEERS.as_flattened())] {
            let script = configuration("eth0", addresses, &["0.0.0.0/0", "::/0"]);
            namespace.run("ip -batch -", &format!("link set lo up\n{script}"));
        }
        Self { container, podman, outside }
    }

    /// One connection to each port of each peer, and one from some peer to each port of the container's.
    pub(crate) fn connections(&self, first_port: u16) -> Vec<Connection> {
        let (mut connections, address) = (Vec::new(), |text: &str| text.parse::<IpAddr>().unwrap());
        for (own, peers) in OWN.into_iter().zip(PEERS) {
            for (port, client) in PORTS.into_iter().zip(peers) {
                for (peer, inbound) in peers.map(|peer| (peer, false)).into_iter().chain([(client, true)]) {
                    let source = first_port + connections.len() as u16;
                    let ports = if inbound { [port, source] } else { [source, port] };
                    connections.push(
                        self.connect([(address(own), ports[0]).into(), (address(peer), ports[1]).into()], inbound),
                    );
                }
            }
        }
        connections
    }

    fn connect(&self, ends: [SocketAddr; 2], inbound: bool) -> Connection {
        let [own, peer] = [(&self.container, ends[0]), (&self.outside, ends[1])].map(|(namespace, end)| {
            let socket = namespace.enter(|| Socket::new(Domain::for_address(end), Type::STREAM.nonblocking(), None));
            let socket = socket.unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&end.into()).unwrap();
            socket
        });
        let (client, server) = if inbound { (&peer, &own) } else { (&own, &peer) };
        server.listen(1).unwrap();
        // A refusal shows later, as a connection that gets nowhere.
        drop(client.connect(&ends[usize::from(!inbound)].into()));
        Connection { ends, inbound, sockets: [own, peer], step: Step::Accept }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Accept,
    Send,
    Echo,
    Receive,
    Done,
}

pub(crate) struct Connection {
    /// The container's end, then the peer's. `sockets` has the same order.
    pub(crate) ends: [SocketAddr; 2],
    pub(crate) inbound: bool,
    sockets: [Socket; 2],
    step: Step,
}

impl Connection {
    /// Whether the container has sent a byte and got it back.
    pub(crate) fn has_passed(&self) -> bool {
        self.step == Step::Done
    }

    pub(crate) fn send_again(&mut self) {
        self.step = Step::Send;
    }

    fn advance(&mut self) -> Option<Step> {
        let ([own, peer], one) = (&mut self.sockets, |result: std::io::Result<usize>| result.ok().filter(|&n| n == 1));
        match self.step {
            Step::Accept => {
                let server = if self.inbound { own } else { peer };
                *server = server.accept().ok()?.0;
                server.set_nonblocking(true).unwrap();
                Some(Step::Send)
            }
            Step::Send => one(own.write(b"?")).map(|_| Step::Echo),
            Step::Echo => one(peer.read(&mut [0])).and_then(|_| one(peer.write(b"!"))).map(|_| Step::Receive),
            Step::Receive => one(own.read(&mut [0])).map(|_| Step::Done),
            Step::Done => None,
        }
    }
}

/// Lets all connections get as far as they can. It waits for those that are `expected` to pass.
pub(crate) fn exchange(connections: &mut [Connection], expected: impl Fn(&Connection) -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    for round in 1.. {
        for connection in connections.iter_mut() {
            connection.step = connection.advance().unwrap_or(connection.step);
        }
        if round >= MIN_ROUNDS {
            if Instant::now() > deadline || connections.iter().all(|one| one.has_passed() || !expected(one)) {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
