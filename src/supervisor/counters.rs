//! Counting what becomes of connections, and telling the meter, the log and the main thread.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bypassd_core::policy::{Log, Reason};
use bypassd_core::ports::Transport;
use bypassd_ipc::protocol::Channel;
use bypassd_sys::closed::Announcements;
use bypassd_sys::netns::NetNs;
use bypassd_sys::sockaddr::canonical;
use bypassd_sys::{procfs, tcp};
use socket2::Socket;

use super::call::{Call, Kind};
use super::{Context, Handles, Report};
use crate::shared::access::{Ruling, Target};
use crate::shared::journal::{Journal, Outcome};
use crate::shared::meter::{Account, Details, Meter};

pub(crate) struct Counters {
    context: Arc<Context>,
    journal: Arc<Journal>,
    account: Arc<Account>,
    link: Arc<Channel>,
}

impl Counters {
    pub(crate) fn new(handles: &Handles, link: Arc<Channel>) -> Self {
        let Handles { context, journal, account, .. } = handles.clone();
        Self { context, journal, account, link }
    }

    pub(crate) fn meter(&self) -> (&Meter, &Arc<Account>) {
        (self.context.meter(), &self.account)
    }

    pub(crate) fn logs_all(&self) -> bool {
        self.account.level() == Log::All
    }

    /// Gives the main thread news that it can do without while it is busy.
    pub(crate) fn tell(&self, report: &Report) {
        let _ = self.link.send(report, &[]);
    }

    /// Gives the main thread a descriptor.
    pub(crate) fn send(&self, report: &Report, fd: BorrowedFd<'_>) -> io::Result<()> {
        self.link.send(report, &[fd])
    }

    /// Has the meter hear of the sockets that close in this namespace.
    pub(crate) fn hear_closes_in(&self, namespace: &NetNs) -> io::Result<()> {
        let source = namespace.enter(Announcements::open)?;
        source.listen(true).and_then(|()| self.send(&Report::Announcements, source.as_fd()))
    }

    /// Counts one for the container that made the call.
    pub(crate) fn count(&self, call: &Call, outcome: Outcome) {
        self.add(call.source.row(), outcome, 1);
    }

    fn details(call: &Call, ends: [SocketAddr; 2]) -> Details {
        Details { program: procfs::program(call.tid).ok(), ..Details::new(call.kind != Kind::Connect, ends) }
    }

    /// Counts a connection that has got `socket` from us. `ends` are the container's and its peer's.
    pub(crate) fn switched(&self, call: &Call, outcome: Outcome, socket: &Socket, [mut local, peer]: [SocketAddr; 2]) {
        let ((meter, account), row) = (self.meter(), call.source.row());
        self.add(row, outcome, 1);
        let details = meter.log().admits(account, row, outcome).then(|| {
            if local.port() == 0 {
                local.set_port(tcp::local_address(socket).map_or(0, |own| own.port()));
            }
            Self::details(call, [local, peer])
        });
        meter.open((account, row), outcome, details, || tcp::cookie(socket));
    }

    /// Counts a `connect` that is left to the kernel, or refused. Only the log asks for the program's socket.
    pub(crate) fn unswitched(&self, call: &Call, outcome: Outcome, socket: impl FnOnce() -> io::Result<Socket>) {
        let ((meter, account), row) = (self.meter(), call.source.row());
        self.add(row, outcome, 1);
        let socket = meter.log().admits(account, row, outcome).then(socket).and_then(Result::ok);
        let Some(socket) = socket.filter(tcp::is_tcp) else { return };
        let Some((local, peer)) = tcp::local_address(&socket).ok().zip(call.address()) else { return };
        let details = Self::details(call, [local, peer].map(canonical));
        match outcome {
            Outcome::Refused(_) => meter.log_start((account, row), 0, outcome, &details),
            _ => meter.open((account, row), outcome, Some(details), || tcp::cookie(&socket)),
        }
    }

    /// Counts and logs what a policy refuses, or would. Gives whether it does.
    pub(crate) fn objection(&self, call: Option<&Call>, ruling: Ruling, mut details: Details) -> bool {
        let ((meter, account), row, refuses) =
            (self.meter(), call.map_or(0, |call| call.source.row()), ruling.refuses());
        if meter.admits_ruling((account, row), &ruling) {
            details.program = call.and_then(|call| procfs::program(call.tid).ok());
            meter.log_ruling((account, row), ruling, &details, None);
        }
        self.report_count();
        refuses
    }

    /// Whether a policy has rules for the namespace's clients.
    pub(crate) fn screens_clients(&self, owner: &str) -> bool {
        self.context.enforcement().current().of(owner).any(|subject| subject.enforces(true))
    }

    /// Holds a client to the policies, and gives whether it is refused. `ends` are the container's and the client's.
    pub(crate) fn refuses_client(&self, owner: &str, transport: Transport, ends: [SocketAddr; 2]) -> bool {
        let ruling = self.context.enforcement().current().client(owner, Target::client(transport, ends), false);
        ruling.is_some_and(|ruling| self.objection(None, ruling, Details { transport, ..Details::new(true, ends) }))
    }

    /// Counts a client that is refused. `ends` are the container's and the client's, if they are known.
    pub(crate) fn refused_client(&self, reason: Reason, ends: Option<[SocketAddr; 2]>) {
        let ((meter, account), outcome) = (self.meter(), Outcome::Refused(reason));
        self.add(0, outcome, 1);
        if let Some(ends) = ends.filter(|_| meter.log().admits(account, 0, outcome)) {
            meter.log_start((account, 0), 0, outcome, &Details::new(true, ends));
        }
    }

    /// Only a container's first outcome of each kind is reported for the daemon's own log, which bounds its lines.
    pub(crate) fn add(&self, row: usize, outcome: Outcome, amount: u64) {
        if self.journal.add(row, outcome, amount) == 0 {
            self.tell(&Report::First { row, outcome });
        }
        self.report_count();
    }

    fn report_count(&self) {
        if self.context.take_count_request() && self.link.send(&Report::Counted, &[]).is_err() {
            self.context.report_next_count();
        }
    }
}
