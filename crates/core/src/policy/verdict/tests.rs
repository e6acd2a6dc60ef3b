use super::*;
use crate::nftables::tests::dropping;

const ETH0: u32 = 2;
const UPLINK: PodmanHop = PodmanHop { uplink: true, direct: false, translated: false, host_alias: false };

fn by(interface: u32) -> HostHop {
    HostHop { interface, ..HostHop::default() }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// A container with one bypass network, and a destination beyond every gateway.
struct World {
    path: Path,
    own: Rules,
    podman: Rules,
    options: Options,
    internal: bool,
    sealed: bool,
}

impl World {
    fn new(change: impl FnOnce(&mut Self)) -> Self {
        let path = Path {
            own: Hop::Out(OwnHop { source: ip("10.89.0.2"), direct: false, attachment: Some(0), other_network: false }),
            podman: Hop::Out(UPLINK),
            host: Hop::Out(by(ETH0)),
        };
        let (own, podman, options, internal, sealed) = Default::default();
        let mut world = Self { path, own, podman, options, internal, sealed };
        change(&mut world);
        world
    }

    fn facts(&self) -> Facts<'_> {
        let ours = matches!(self.path.own, Hop::Out(OwnHop { attachment: Some(_), .. }));
        let network = ours.then_some((&self.options, self.internal));
        Facts { path: self.path, own_rules: &self.own, podman_rules: &self.podman, network, sealed: self.sealed }
    }

    fn own_hop(&mut self, direct: bool, attachment: Option<usize>) {
        self.path.own = Hop::Out(OwnHop { source: ip("10.89.0.2"), direct, attachment, other_network: false });
    }
}

fn route(interface: u32, pinned: bool) -> Verdict {
    Ok(Route { source: ip("10.89.0.2"), interface, pinned, from: None, mtu: None })
}

fn switched(interface: u32) -> Verdict {
    route(interface, true)
}

type Change = fn(&mut World);

/// What keeps a connection from being switched, whichever way it goes.
const OBSTACLES: [(Change, Reason); 11] = [
    (|world| world.options.mode = Mode::Off, Reason::Mode),
    (|world| world.internal = true, Reason::Internal),
    (|world| world.path.own = Hop::Nowhere, Reason::OwnRoute),
    (|world| world.own_hop(false, None), Reason::OwnRoute),
    (|world| world.own_hop(true, Some(0)), Reason::PodmanNetwork),
    (|world| world.own.filters = true, Reason::OwnFirewall),
    (|world| world.own.selective_routing = true, Reason::OwnRoute),
    (|world| world.podman.filters = true, Reason::PodmanFirewall),
    (|world| world.path.podman = Hop::Nowhere, Reason::PodmanRoute),
    (|world| world.path.host = Hop::Local, Reason::HostAddress),
    (|world| world.path.host = Hop::Out(by(LOOPBACK_INTERFACE)), Reason::HostRoute),
];

#[test]
fn each_obstacle_holds_in_both_directions() {
    let far = ip("198.51.100.7");
    let both = |world: World| {
        [outbound(&world.facts(), Mode::Full, far), inbound(&world.facts(), Mode::Full, far, Some(ETH0))]
    };
    assert_eq!(both(World::new(|_| {})), [switched(ETH0); 2]);
    for (change, reason) in OBSTACLES {
        assert_eq!(both(World::new(change)), [Err(reason); 2]);
    }
    assert_eq!(both(World::new(|world| world.options.mode = Mode::Egress)), [switched(ETH0), Err(Reason::Mode)]);
    assert_eq!(
        both(World::new(|world| world.options.exclude = vec!["198.51.100.0/24".parse().unwrap()])),
        [Err(Reason::Excluded), switched(ETH0)]
    );
}

#[test]
fn special_addresses_are_never_switched() {
    let world = World::new(|_| {});
    for address in [
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "0.1.2.3",
        "::",
        "::1",
        "::127.0.0.1",
        "169.254.1.2",
        "fe80::1",
        "224.0.0.1",
        "ff02::1",
        "255.255.255.255",
    ] {
        assert!(outbound(&world.facts(), Mode::Full, ip(address)).is_err(), "{address}");
    }
}

#[test]
fn an_address_that_slirp4netns_emulates_is_not_switched() {
    let world = World::new(|world| world.path.podman = Hop::Out(PodmanHop { direct: true, ..UPLINK }));
    assert_eq!(outbound(&world.facts(), Mode::Full, ip("10.0.2.2")), Err(Reason::PodmanRoute));
}

#[test]
fn a_client_whose_replies_take_another_interface_is_relayed() {
    let verdict = inbound(&World::new(|_| {}).facts(), Mode::Full, ip("198.51.100.7"), Some(ETH0 + 1));
    assert_eq!(verdict, Err(Reason::HostRoute));
}

#[test]
fn only_a_pinned_socket_is_kept_from_an_ambiguous_route() {
    let both = |change: Change| {
        let mut world = World::new(|world| world.path.host = Hop::Out(HostHop { ambiguous: true, ..by(ETH0) }));
        change(&mut world);
        let far = ip("198.51.100.7");
        [outbound(&world.facts(), Mode::Full, far), inbound(&world.facts(), Mode::Full, far, Some(ETH0))]
    };
    assert_eq!(both(|_| {}), [Err(Reason::Pin); 2]);
    assert_eq!(both(|world| (world.sealed, world.options.pin) = (true, Pin::Always)), [Err(Reason::Pin); 2]);
    assert_eq!(both(|world| world.sealed = true), [route(ETH0, false); 2]);
}

#[test]
fn an_address_that_pasta_translates_is_not_switched() {
    let world = World::new(|world| world.path.podman = Hop::Out(PodmanHop { translated: true, ..UPLINK }));
    assert_eq!(outbound(&world.facts(), Mode::Full, ip("198.51.100.7")), Err(Reason::Pasta));
}

#[test]
fn a_local_client_is_handed_over_under_the_seal_or_on_request() {
    let verdict = |change: Change| inbound_local(&World::new(change).facts(), Mode::Full, Some(LOOPBACK_INTERFACE));
    let relaying: [Change; 3] = [
        |_| {},
        |world| (world.sealed, world.options.pin) = (true, Pin::Always),
        |world| (world.sealed, world.options.loopback) = (true, Loopback::Relay),
    ];
    assert_eq!(relaying.map(verdict), [Err(Reason::LocalClient); 3]);
    assert_eq!(verdict(|world| world.sealed = true), route(LOOPBACK_INTERFACE, false));
    assert_eq!(verdict(|world| world.options.loopback = Loopback::Switch), switched(LOOPBACK_INTERFACE));
    assert_eq!(
        verdict(|world| (world.options.loopback, world.internal) = (Loopback::Switch, true)),
        Err(Reason::Internal)
    );
}

#[test]
fn only_what_would_stop_a_connection_resets_it() {
    let ends = ["10.89.0.2:40000".parse().unwrap(), "198.51.100.7:443".parse().unwrap()];
    let resets = |change: Change| must_reset(&World::new(change).facts(), ends, false);
    assert!(!resets(|world| world.options.mode = Mode::Off));
    assert!(!resets(|world| world.own.filters = true));
    assert!(!resets(|world| world.path.own =
        Hop::Out(OwnHop { source: ip("10.89.1.2"), direct: false, attachment: None, other_network: true })));
    assert!(!resets(|world| world.own = dropping(22, None)));
    assert!(!resets(|world| world.own = dropping(443, Some([203, 0, 113, 7].into()))));
    assert!(resets(|world| world.own = dropping(443, Some([198, 51, 100, 7].into()))));
    assert!(resets(|world| world.own = dropping(443, None)));
    assert!(resets(|world| world.podman.add_opaque_filter()));
    assert!(resets(|world| world.own_hop(false, None)));
    assert!(resets(|world| world.path.podman = Hop::Nowhere));
}

#[test]
fn a_container_gets_the_highest_mode_of_its_networks_that_are_not_internal() {
    let decide = |networks: &[(Mode, bool)], max_mode| supervision(networks.iter().copied(), max_mode);
    assert_eq!(decide(&[(Mode::Egress, false), (Mode::Full, true)], None), Ok(Mode::Egress));
    assert_eq!(decide(&[(Mode::Full, false)], Some(Mode::Egress)), Ok(Mode::Egress));
    assert_eq!(decide(&[(Mode::Full, true)], None), Err(Unsupervised::Internal));
    assert_eq!(decide(&[(Mode::Off, false)], None), Err(Unsupervised::ModeOff));
}

#[test]
fn only_a_rule_that_may_concern_it_stops_a_connection_between_hosts() {
    let verdict = |change: Change, max_mode, arrived| {
        let mut world = World::new(|world| world.options.mode = Mode::Multinode);
        change(&mut world);
        remote(&world.facts(), max_mode, 80, "10.90.7.2:40000".parse().unwrap(), arrived)
    };
    let allowed: [Change; 3] = [
        |world| world.own_hop(true, Some(0)),
        |world| world.own = dropping(22, None),
        |world| world.path.podman = Hop::Nowhere,
    ];
    for change in allowed {
        assert_eq!(verdict(change, Mode::HIGHEST, Some(ETH0)), switched(ETH0));
    }
    let obstacles: [(Change, Reason); 8] = [
        (|world| world.options.mode = Mode::Full, Reason::Mode),
        (|world| world.internal = true, Reason::Internal),
        (|world| world.options.exclude = vec!["10.90.7.0/24".parse().unwrap()], Reason::Excluded),
        (|world| world.own_hop(false, None), Reason::OwnRoute),
        (|world| world.own = dropping(80, None), Reason::OwnFirewall),
        (|world| world.own.diverts = true, Reason::OwnFirewall),
        (|world| world.podman.add_opaque_filter(), Reason::PodmanFirewall),
        (|world| world.path.host = Hop::Out(by(LOOPBACK_INTERFACE)), Reason::HostRoute),
    ];
    for (change, reason) in obstacles {
        assert_eq!(verdict(change, Mode::HIGHEST, None), Err(reason));
    }
    assert_eq!(verdict(|_| {}, Mode::Full, None), Err(Reason::Mode));
    assert_eq!(verdict(|_| {}, Mode::HIGHEST, Some(ETH0 + 1)), Err(Reason::HostRoute));
}

#[test]
fn neighbours_are_paired_only_where_no_rule_expects_their_packets() {
    let verdict = |change: Change| {
        let mut world = World::new(|world| world.own_hop(true, Some(0)));
        world.options.local = Local::Pair;
        change(&mut world);
        neighbour(&world.facts(), Mode::HIGHEST, ip("10.89.0.3"))
    };
    assert_eq!(verdict(|world| world.internal = true), Ok((ip("10.89.0.2"), Local::Pair)));
    let obstacles: [(Change, Reason); 7] = [
        (|world| world.options.local = Local::Bridge, Reason::PodmanNetwork),
        (|world| world.own_hop(false, Some(0)), Reason::PodmanNetwork),
        (|world| world.path.own = Hop::Local, Reason::Loopback),
        (|world| world.options.mode = Mode::Off, Reason::Mode),
        (|world| world.options.exclude = vec!["10.89.0.3/32".parse().unwrap()], Reason::Excluded),
        (|world| world.own.filters = true, Reason::OwnFirewall),
        (|world| world.podman.filters = true, Reason::PodmanFirewall),
    ];
    for (change, reason) in obstacles {
        assert_eq!(verdict(change), Err(reason));
    }
}
