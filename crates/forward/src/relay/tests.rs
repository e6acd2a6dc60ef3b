use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread;

use bypassd_core::policy::Reason;
use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::FromHelper;
use bypassd_sys::tcp;
use nix::sys::epoll::EpollCreateFlags;
use socket2::{Domain, Socket, Type};

use super::*;
use crate::dial::{Dial, Fixed, Origin};
use crate::wait;

const TIMEOUT: Duration = Duration::from_secs(30);

type Job = Box<dyn FnOnce(&mut Relays, &Epoll) + Send>;

/// A relay on a thread of its own, in front of one server.
struct Fixture {
    jobs: Sender<Job>,
    server: TcpListener,
}

impl Fixture {
    fn new(limits: Limits) -> Self {
        let (jobs, inbox) = mpsc::channel::<Job>();
        thread::spawn(move || {
            let (mut relays, epoll) = (
                Relays { limits, ..Relays::new(Tally::new().unwrap()) },
                Epoll::new(EpollCreateFlags::empty()).unwrap(),
            );
            let mut events = [EpollEvent::empty(); 64];
            loop {
                match inbox.try_recv() {
                    Ok(job) => job(&mut relays, &epoll),
                    Err(TryRecvError::Empty) => {}
                    Err(TryRecvError::Disconnected) => return,
                }
                let soon = Instant::now() + Duration::from_millis(2);
                let next = relays.advance(Instant::now()).map_or(soon, |next| next.min(soon));
                wait(&epoll, &mut events, Some(next)).unwrap().iter().for_each(|event| relays.on_event(event));
            }
        });
        Self { jobs, server: listener() }
    }

    fn with<T: Send + 'static>(&self, job: impl FnOnce(&mut Relays, &Epoll) -> T + Send + 'static) -> T {
        let (answer, result) = mpsc::channel();
        self.jobs.send(Box::new(move |relays, epoll| answer.send(job(relays, epoll)).unwrap())).unwrap();
        result.recv().unwrap()
    }

    fn client_of(&self, server: SocketAddr) -> TcpStream {
        let (client, accepted) = pair();
        let (peer, port, reason) = (client.local_addr().unwrap(), server.port(), Reason::Mode);
        let who = Client {
            transport: Transport::Tcp,
            peer,
            origin: Origin::HostPort,
            port,
            reason,
            is_counted: true,
            keeps_port: true,
        };
        self.with(move |relays, epoll| relays.connect(epoll, accepted, &who, || Fixed(server.ip()).dial(&who)));
        client
    }

    /// The client's end and the server's.
    fn connect(&self) -> (TcpStream, TcpStream) {
        (self.client_of(self.server.local_addr().unwrap()), accept(&self.server))
    }

    /// A connection with the client's end first, and another with the server's.
    fn both_directions(&self) -> [(TcpStream, TcpStream); 2] {
        let (client, server) = self.connect();
        [self.connect(), (server, client)]
    }

    fn await_empty(&self) {
        until(|| self.with(|relays, _| relays.is_empty()));
    }
}

/// How many clients were dropped at a limit since the last call.
fn refused(relays: &Relays) -> u64 {
    relays.tally.take_news().iter().map(|news| if let FromHelper::Refused(count) = news { *count } else { 0 }).sum()
}

fn listener() -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    SockRef::from(&listener).set_read_timeout(Some(TIMEOUT)).unwrap();
    listener
}

fn accept(listener: &TcpListener) -> TcpStream {
    listener.accept().unwrap().0
}

fn pair() -> (TcpStream, TcpStream) {
    let listener = listener();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    (client, accept(&listener))
}

fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never came true");
        thread::sleep(Duration::from_millis(2));
    }
}

fn pattern(seed: u32, size: usize) -> Vec<u8> {
    (0..size as u32 / 4).flat_map(|word| word.wrapping_mul(2_654_435_761).wrapping_add(seed).to_le_bytes()).collect()
}

/// All that arrives, and how it ends.
fn read_to_end(mut socket: &TcpStream) -> (Vec<u8>, Option<ErrorKind>) {
    let mut bytes = Vec::new();
    let error = socket.read_to_end(&mut bytes).err();
    (bytes, error.map(|error| error.kind()))
}

fn send_and_shut_down(mut socket: &TcpStream, bytes: &[u8]) {
    socket.write_all(bytes).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
}

fn reset(socket: TcpStream) {
    until(|| tcp::unsent_bytes(&socket).unwrap() == 0);
    SockRef::from(&socket).set_linger(Some(Duration::ZERO)).unwrap();
}

/// Writes until every buffer on the way is full, and returns how much that took.
fn fill_buffers(mut socket: &TcpStream) -> usize {
    socket.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    let chunk = [7; 1 << 16];
    let writes = std::iter::from_fn(|| socket.write(&chunk).ok());
    writes.take(4096).sum()
}

fn assert_works((client, server): &(TcpStream, TcpStream)) {
    send_and_shut_down(client, b"ping");
    assert_eq!(read_to_end(server), (b"ping".to_vec(), None));
    send_and_shut_down(server, b"pong");
    assert_eq!(read_to_end(client), (b"pong".to_vec(), None));
}

#[test]
fn either_side_can_half_close_and_still_receive() {
    let fixture = Fixture::new(Limits::default());
    let connections = fixture.both_directions();
    connections.iter().for_each(assert_works);
    fixture.await_empty();
}

#[test]
fn more_bulk_streams_than_pipes_arrive_exactly() {
    let fixture = Fixture::new(Limits::default());
    let connections: Vec<_> = (0..5).map(|_| fixture.connect()).collect();
    thread::scope(|scope| {
        let directions = connections.iter().flat_map(|(client, server)| [(client, server), (server, client)]);
        for ((from, to), seed) in directions.zip(0..) {
            scope.spawn(move || {
                let bytes = pattern(seed, 6 << 20);
                thread::scope(|scope| {
                    scope.spawn(|| send_and_shut_down(from, &bytes));
                    let (got, error) = read_to_end(to);
                    assert!(got == bytes && error.is_none(), "{} bytes, then {error:?}", got.len());
                });
            });
        }
    });
    fixture.await_empty();
    until(|| fixture.with(|relays, _| relays.advance(Instant::now()).is_none()));
}

#[test]
fn a_reset_is_passed_on_after_the_data() {
    let fixture = Fixture::new(Limits::default());
    for (mut from, to) in fixture.both_directions() {
        from.write_all(b"last words").unwrap();
        reset(from);
        assert_eq!(read_to_end(&to), (b"last words".to_vec(), Some(ErrorKind::ConnectionReset)));
    }
    fixture.await_empty();
}

#[test]
fn a_reset_waits_for_a_slow_reader() {
    let fixture = Fixture::new(Limits::default());
    let (client, mut server) = fixture.connect();
    // More than the client's window and less than the relay can queue, so that some is unsent when the reset comes.
    let bytes = pattern(1, 192 << 10);
    server.write_all(&bytes).unwrap();
    reset(server);
    until(|| fixture.with(|relays, _| relays.connections.values().all(|it| it.has_failed())));
    let (got, error) = read_to_end(&client);
    assert_eq!((got.len(), error), (bytes.len(), Some(ErrorKind::ConnectionReset)));
    assert!(got == bytes);
}

#[test]
fn a_reset_does_not_wait_for_ever() {
    let fixture = Fixture::new(Limits::default());
    let (client, server) = fixture.connect();
    fill_buffers(&server);
    SockRef::from(&server).set_linger(Some(Duration::ZERO)).unwrap();
    drop(server);
    let mut clock = Instant::now();
    until(|| {
        clock += TICK;
        fixture.with(move |relays, _| relays.advance(clock).is_none() && relays.is_empty())
    });
    assert_eq!(read_to_end(&client).1, Some(ErrorKind::ConnectionReset));
}

#[test]
fn writing_to_a_closed_peer_fails_after_an_orderly_end() {
    let fixture = Fixture::new(Limits::default());
    for (mut from, to) in fixture.both_directions() {
        drop(to);
        assert_eq!(read_to_end(&from), (vec![], None));
        until(|| from.write(b"anyone?").is_err_and(|error| error.kind() == ErrorKind::BrokenPipe));
    }
    fixture.await_empty();
}

#[test]
fn a_reader_that_stalls_holds_up_only_its_own_writer_and_loses_nothing() {
    let fixture = Fixture::new(Limits::default());
    let (client, server) = fixture.connect();
    let written = fill_buffers(&client);
    assert!(written < 128 << 20, "{written} bytes went nowhere");
    assert_works(&fixture.connect());
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_to_end(&server).0.len(), written);
}

#[test]
fn bytes_left_in_a_pipe_reach_no_other_client() {
    let fixture = Fixture::new(Limits::default());
    let (client, server) = fixture.connect();
    fill_buffers(&server);
    drop((client, server));
    fixture.await_empty();
    let (client, server) = fixture.connect();
    let bytes = pattern(2, 2 << 20);
    thread::scope(|scope| {
        scope.spawn(|| send_and_shut_down(&server, &bytes));
        assert!(read_to_end(&client).0 == bytes);
    });
}

#[test]
fn urgent_data_does_not_stall_or_end_the_stream() {
    let fixture = Fixture::new(Limits::default());
    let (mut client, server) = fixture.connect();
    let bytes = pattern(3, 2 << 20);
    thread::scope(|scope| {
        scope.spawn(|| {
            let (before, after) = bytes.split_at(1 << 20);
            client.write_all(before).unwrap();
            SockRef::from(&client).send_out_of_band(b"!").unwrap();
            client.write_all(after).unwrap();
        });
        let mut got = vec![0; bytes.len()];
        (&server).read_exact(&mut got).unwrap();
        assert!(got == bytes);
    });
}

#[test]
fn a_client_is_dropped_if_nothing_listens() {
    let fixture = Fixture::new(Limits::default());
    // Bound, so that no other test gets the port.
    let closed = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    closed.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let client = fixture.client_of(closed.local_addr().unwrap().as_socket().unwrap());
    assert_eq!(read_to_end(&client), (vec![], None));
    assert_eq!(fixture.with(|relays, _| (relays.is_empty(), refused(relays))), (true, 0));
}

#[test]
fn a_joined_connection_closes_gracefully_and_both_sides_get_podmans_socket_options() {
    let fixture = Fixture::new(Limits::default());
    let ((client, outer), (server, inner)) = (pair(), pair());
    SockRef::from(&inner).set_linger(Some(Duration::ZERO)).unwrap();
    let copies = [&outer, &inner].map(|side| Socket::from(side.try_clone().unwrap()));
    fixture.with(|relays, epoll| relays.join(epoll, outer, inner));
    for side in copies {
        until(|| side.keepalive().unwrap() && side.tcp_keepalive_time().unwrap().as_secs() == 15);
        assert_eq!((side.tcp_nodelay().unwrap(), side.linger().unwrap()), (true, None));
    }
    assert_works(&(client, server));
}

#[test]
fn past_the_limit_only_the_new_client_is_dropped() {
    let fixture = Fixture::new(Limits { connections: 2, ..Limits::default() });
    let open = fixture.both_directions();
    assert_eq!(read_to_end(&fixture.client_of(fixture.server.local_addr().unwrap())), (vec![], None));
    assert_eq!(fixture.with(|relays, _| refused(relays)), 1);
    open.iter().for_each(assert_works);
    fixture.await_empty();
    assert_works(&fixture.connect());
}

#[test]
fn a_server_that_never_accepts_costs_little_and_is_served_once_it_does() {
    let fixture = Fixture::new(Limits { connecting: 3, ..Limits::default() });
    let stalled = listener();
    let address = stalled.local_addr().unwrap();
    SockRef::from(&stalled).listen(0).unwrap();
    let _fills_the_backlog = TcpStream::connect(address).unwrap();
    let _clients: Vec<_> = (0..20).map(|_| fixture.client_of(address)).collect();
    assert_eq!(fixture.with(|relays, _| (relays.connections.len(), refused(relays))), (3, 17));
    assert_works(&fixture.connect());

    SockRef::from(&stalled).listen(16).unwrap();
    let client = fixture.client_of(address);
    client.set_nonblocking(true).unwrap();
    let mut served = Vec::new();
    for _ in 0..5 {
        served.push(accept(&stalled));
        served.last().unwrap().write_all(b"!").unwrap();
    }
    until(|| (&client).read(&mut [0]).is_ok_and(|size| size == 1));
}
