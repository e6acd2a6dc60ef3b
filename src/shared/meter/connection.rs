//! An open connection that the meter follows, and its form in the memory that outlives the daemon.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{SystemTime, UNIX_EPOCH};

use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::intercept::Job;

use crate::shared::journal::Outcome;
use crate::shared::peers::ticket;

pub(super) const WORDS: usize = 16;

/// The time, in microseconds since the epoch.
pub(super) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

/// What the log says of a connection. The addresses are as the program sees them, and never IPv4-mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Details {
    pub began: u64,
    pub inbound: bool,
    pub transport: Transport,
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The process, and its name.
    pub program: Option<(u32, [u8; 16])>,
}

impl Details {
    /// Of a TCP connection that begins now.
    pub(crate) fn new(inbound: bool, [local, peer]: [SocketAddr; 2]) -> Self {
        Self { began: now(), inbound, transport: Transport::Tcp, local, peer, program: None }
    }
}

impl From<&Job> for Details {
    fn from(job: &Job) -> Self {
        Self { began: job.began_usec, program: job.program, ..Self::new(false, job.ends) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    pub cookie: u64,
    /// Its container's, in the journal.
    pub row: usize,
    pub outcome: Outcome,
    /// The bytes that are in the container's totals already.
    pub counted: [u64; 2],
    /// Only for one that is in the log.
    pub details: Option<Details>,
}

/// A socket's bytes without the ticket that goes ahead of the program's between hosts.
pub(crate) fn without_ticket([sent, received]: [u64; 2], outcome: Outcome) -> [u64; 2] {
    let ticket = |way| if outcome == way { ticket::LENGTH as u64 } else { 0 };
    [sent.saturating_sub(ticket(Outcome::RemoteOut)), received.saturating_sub(ticket(Outcome::RemoteIn))]
}

fn halves(bits: u128) -> [u64; 2] {
    [bits as u64, (bits >> 64) as u64]
}

fn whole(halves: &[u64]) -> u128 {
    u128::from(halves[1]) << 64 | u128::from(halves[0])
}

impl Connection {
    /// The words are: the cookie, the account, the row, the outcome and the two counts. For a logged connection there
    /// follow the start, the direction, the ports, the process, and two words each for its name and the addresses.
    pub(super) fn to_words(self, account: u64) -> [u64; WORDS] {
        let mut words = [0; WORDS];
        let [sent, received] = self.counted;
        words[..6].copy_from_slice(&[
            self.cookie,
            account,
            self.row as u64,
            self.outcome.column() as u64,
            sent,
            received,
        ]);
        if let Some(Details { began, inbound, local, peer, program, .. }) = self.details {
            let (pid, name) = program.unwrap_or_default();
            let ports = u64::from(local.port()) << 16 | u64::from(peer.port());
            let bits = |end: SocketAddr| match end.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
                IpAddr::V6(ip) => ip.to_bits(),
            };
            words[6..10].copy_from_slice(&[began, inbound.into(), ports, pid.into()]);
            words[10..]
                .copy_from_slice([u128::from_le_bytes(name), bits(local), bits(peer)].map(halves).as_flattened());
        }
        words
    }

    /// With its account's key.
    pub fn from_words(words: [u64; WORDS]) -> Option<(u64, Self)> {
        let [cookie, account, row, column, sent, received, began, inbound, ports, pid, ..] = words;
        let end = |at: usize, port: u64| (Ipv6Addr::from_bits(whole(&words[at..])).to_canonical(), port as u16).into();
        let details = (began != 0).then(|| Details {
            began,
            program: (pid != 0).then(|| (pid as u32, whole(&words[10..]).to_le_bytes())),
            ..Details::new(inbound != 0, [end(12, ports >> 16), end(14, ports)])
        });
        let outcome = Outcome::all().find(|outcome| outcome.column() as u64 == column)?;
        Some((account, Self { cookie, row: row as usize, outcome, counted: [sent, received], details }))
    }
}
