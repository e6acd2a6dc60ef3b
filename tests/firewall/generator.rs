//! Random rule sets, as `nft` and `iptables-nft` take them.

use crate::traffic::{OWN, PEERS, PORTS};

/// For each family: ranges that hold some of the addresses in use, or none of them.
const RANGES: [&[&str]; 2] = [
    &["198.18.0.0/25", "198.18.0.0/16", "198.18.0.0/15", "198.19.0.0/20", "10.0.0.0/8", "203.0.113.0/24"],
    &["2001:db8::/113", "2001:db8::/64", "2001:db8::/32", "2001:db8:4::/46", "fd00::/8", "2001:db8:9::/48"],
];
const SPANS: [[&str; 2]; 2] = [
    ["198.18.0.3-198.18.0.130", "198.18.0.131-198.19.7.1"],
    ["2001:db8::3-2001:db8::8002", "2001:db8::8003-2001:db8:7::1"],
];
const UNUSED_ADDRESSES: [&str; 2] = ["203.0.113.9", "2001:db8:9::9"];
/// The addresses that Podman's namespace masquerades with.
const UPLINK: [&str; 2] = ["192.0.2.1", "2001:db8:ffff::1"];
const STATES: [&str; 6] = ["new", "established", "established,related", "invalid", "new,invalid", "untracked"];
const REGULAR_CHAINS: usize = 2;

/// A rule set's text, and the command that loads it.
pub(crate) struct Script {
    pub(crate) command: &'static str,
    pub(crate) text: String,
}

pub(crate) struct Generator {
    state: u64,
    /// The rules are for Podman's namespace.
    forwarding: bool,
    /// The families that the current table's rules can name. `sets` has that table's named sets.
    families: &'static [usize],
    sets: Vec<String>,
}

impl Generator {
    pub(crate) fn new(seed: u64, forwarding: bool) -> Self {
        Self { state: seed, forwarding, families: &[], sets: Vec::new() }
    }

    /// SplitMix64, so that a seed means the same with every version of every library.
    fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn sometimes(&mut self, one_in: usize, text: &'static str) -> &'static str {
        if self.below(one_in) == 0 { text } else { "" }
    }

    fn several(&mut self, most: usize, mut one: impl FnMut(&mut Self) -> String) -> Vec<String> {
        (0..=self.below(most)).map(|_| one(self)).collect()
    }

    /// Elements for a set, with no two alike.
    fn elements(&mut self, one: impl FnMut(&mut Self) -> String) -> String {
        let mut elements = self.several(3, one);
        elements.sort();
        elements.dedup();
        elements.join(", ")
    }

    fn address(&mut self, family: usize) -> String {
        let [first, second, third] = PEERS[family];
        self.pick(&[first, second, third, OWN[family], UNUSED_ADDRESSES[family], UPLINK[family]]).into()
    }

    fn addresses(&mut self, family: usize) -> String {
        match self.below(5) {
            0 | 1 => self.pick(RANGES[family]).into(),
            2 => self.pick(&SPANS[family]).into(),
            _ => self.address(family),
        }
    }

    fn port(&mut self) -> String {
        self.pick(&[PORTS[0], PORTS[1], PORTS[2], 53, 40003, 41007]).to_string()
    }

    fn ports(&mut self) -> String {
        match self.below(2) {
            0 => self.pick(&["1-1023", "23-442", "443-8000", "32768-60999", "40005-41010"]).into(),
            _ => self.port(),
        }
    }

    pub(crate) fn script(&mut self) -> Script {
        match self.below(8) {
            0 => Script { command: "iptables-nft-restore", text: self.iptables(0) },
            1 => Script { command: "ip6tables-nft-restore", text: self.iptables(1) },
            _ => Script { command: "nft -f -", text: (0..=self.below(2)).map(|table| self.table(table)).collect() },
        }
    }

    fn table(&mut self, number: usize) -> String {
        let family = self.pick(&["inet", "inet", "inet", "inet", "ip", "ip6", "netdev"]);
        self.families = match family {
            "ip" => &[0],
            "ip6" => &[1],
            _ => &[0, 1],
        };
        // Only a chain that comes later is jumped to, so there is no loop.
        let mut chains = String::new();
        for chain in (0..REGULAR_CHAINS).rev() {
            let rules = self.several(3, |this| this.rule(family, chain + 1)).join("\n    ");
            chains += &format!("  chain c{chain} {{\n    {rules}\n  }}\n");
        }
        for chain in 0..=self.below(2) {
            let (hook, policy) = (self.hook(family), self.sometimes(5, " policy drop;"));
            let rules = self.several(4, |this| this.rule(family, 0)).join("\n    ");
            chains += &format!("  chain base{chain} {{\n    type filter hook {hook};{policy}\n    {rules}\n  }}\n");
        }
        format!("table {family} t{number} {{\n{}{chains}}}\n", std::mem::take(&mut self.sets).concat())
    }

    fn hook(&mut self, family: &str) -> String {
        let hook = match (family, self.forwarding) {
            ("netdev", true) => self.pick(&["ingress device podman1", "ingress device tap0", "egress device tap0"]),
            ("netdev", false) => self.pick(&["ingress device eth0", "egress device eth0"]),
            (_, true) => self.pick(&["forward", "forward", "forward", "prerouting", "postrouting", "input", "output"]),
            (_, false) => self.pick(&["input", "input", "output", "output", "prerouting", "postrouting", "forward"]),
        };
        format!("{hook} priority {}", self.pick(&[0, 0, 0, 0, -1, 10, -150, -300, 200]))
    }

    fn rule(&mut self, table: &str, first_target: usize) -> String {
        // `nft` refuses a rule that names two families or two protocols.
        let (family, protocol) = (self.pick(self.families), self.pick(&["tcp", "tcp", "tcp", "udp"]));
        let mut parts = Vec::new();
        let ip = ["ip", "ip6"][family];
        for kind in 0..6 {
            if self.below([2, 2, 4, 8, 8, 16][kind]) != 0 {
                continue;
            }
            let not = self.sometimes(4, "!= ");
            parts.push(match kind {
                0 => format!("{ip} {} {not}{}", self.pick(&["saddr", "daddr"]), self.address_operand(family)),
                1 => self.port_condition(protocol, not),
                2 if table != "netdev" => format!("ct state {not}{}", self.pick(&STATES)),
                3 if protocol == "udp" => {
                    let header = ["ip protocol", "ip6 nexthdr"][family];
                    format!("{} {not}udp", self.pick(&["meta l4proto", header]))
                }
                3 => self.pick(&["tcp flags syn", "tcp flags & (fin|syn|rst|ack) != syn", "tcp flags ack"]).into(),
                4 => {
                    let (address_side, port_side) =
                        self.pick(&[("saddr", "dport"), ("daddr", "dport"), ("saddr", "sport")]);
                    let pairs = match self.below(2) {
                        0 => self.elements(|this| format!("{} . {}", this.address(family), this.port())),
                        _ => format!("{} . {}", self.addresses(family), self.ports()),
                    };
                    format!("{ip} {address_side} . {protocol} {port_side} {{ {pairs} }}")
                }
                // The reader cannot evaluate any of these.
                5 => self.pick(&["iifname \"lo\"", "oifname != \"lo\"", "meta mark 7", "meta length > 10"]).into(),
                _ => continue,
            });
        }
        if parts.is_empty() {
            parts.push(format!("meta l4proto {}", self.pick(&["icmp", "udp", "!= tcp", "{ udp, icmpv6 }", "tcp"])));
        }
        parts.push(match self.below(10) {
            0 => {
                let entries = PORTS.map(|port| format!("{port} : {}", self.verdict(first_target)));
                format!("th {} vmap {{ {} }}", self.pick(&["sport", "dport"]), entries[self.below(2)..].join(", "))
            }
            1 if table != "netdev" => self.pick(&["counter", "counter reject", "meta mark set 7"]).into(),
            _ => self.verdict(first_target),
        });
        parts.join(" ")
    }

    fn address_operand(&mut self, family: usize) -> String {
        let (name, kind) = (format!("s{}", self.sets.len()), ["ipv4_addr", "ipv6_addr"][family]);
        let (flags, elements) = match self.below(7) {
            0 => ("", self.elements(|this| this.address(family))),
            1 => ("flags interval; auto-merge;", self.elements(|this| this.addresses(family))),
            2 => ("flags timeout;", format!("{} timeout 1h", self.address(family))),
            3 => return format!("{{ {} }}", self.elements(|this| this.addresses(family))),
            _ => return self.addresses(family),
        };
        self.sets.push(format!("  set {name} {{ type {kind}; {flags} elements = {{ {elements} }}; }}\n"));
        format!("@{name}")
    }

    fn port_condition(&mut self, protocol: &str, not: &str) -> String {
        let side = self.pick(&["sport", "dport", "dport"]);
        match self.below(5) {
            0 => format!("{protocol} {side} {not}{{ {} }}", self.elements(Self::ports)),
            1 => format!("{protocol} {side} {} {}", self.pick(&["<", "<=", ">", ">="]), self.port()),
            _ => format!("{protocol} {side} {not}{}", self.ports()),
        }
    }

    fn verdict(&mut self, first_target: usize) -> String {
        let target = first_target + self.below(REGULAR_CHAINS);
        match self.pick(&["drop", "drop", "drop", "accept", "accept", "return", "jump", "jump", "goto"]) {
            verdict @ ("jump" | "goto") if target < REGULAR_CHAINS => format!("{verdict} c{target}"),
            "jump" | "goto" => "drop".into(),
            verdict => verdict.into(),
        }
    }

    fn iptables(&mut self, family: usize) -> String {
        let mut text = String::from("*filter\n:c0 - [0:0]\n");
        for chain in ["INPUT", "FORWARD", "OUTPUT"] {
            text += &format!(":{chain} {} [0:0]\n", self.pick(&["ACCEPT", "ACCEPT", "ACCEPT", "DROP"]));
        }
        for chain in ["c0", "INPUT", "FORWARD", "OUTPUT"] {
            let targets =
                &["DROP", "DROP", "REJECT", "ACCEPT", "ACCEPT", "RETURN", "c0"][..6 + usize::from(chain != "c0")];
            let rule = |this: &mut Self| format!("-A {chain} {} -j {}\n", this.matches(family), this.pick(targets));
            text += &self.several(3, rule).concat();
        }
        text + "COMMIT\n"
    }

    fn matches(&mut self, family: usize) -> String {
        let mut parts = Vec::new();
        for kind in 0..3 {
            let (not, source) = (self.sometimes(4, "! "), self.below(2));
            let (address, port) = (["-d", "-s"][source], ["dport", "sport"][source]);
            parts.push(match (kind, self.below(8)) {
                (0, 0 | 1) => format!("{not}{address} {}", self.address(family)),
                (0, 2 | 3) => format!("{not}{address} {}", self.pick(RANGES[family])),
                (0, 4) => format!("-m iprange {not}--{}-range {}", ["dst", "src"][source], self.pick(&SPANS[family])),
                (1, 0 | 1) => format!("-p tcp {not}--{port} {}", self.ports().replace('-', ":")),
                (1, 2) => format!(
                    "-p tcp -m multiport {not}--{port}s {}",
                    self.several(3, Self::ports).join(",").replace('-', ":")
                ),
                (1, 3) => format!("-p tcp {not}--syn"),
                (1, 4) => format!("{not}-p {}", self.pick(&["udp", ["icmp", "icmpv6"][family]])),
                (1, 5) => format!("-p udp --{port} {}", self.port()),
                (2, 0) => format!("-m conntrack {not}--ctstate {}", self.pick(&STATES).to_uppercase()),
                (2, 1) => format!("-m state {not}--state {}", self.pick(&STATES).to_uppercase()),
                (2, 2) => "-m comment --comment mine".into(),
                _ => continue,
            });
        }
        parts.join(" ")
    }
}
