//! The ledger, without a kernel.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bypassd_core::policy::{Log, Reason};
use bypassd_core::record::{Attachment, Record};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::ledger::Ledger;
use super::log::ConnectionLog;
use super::{Account, Connection, Details, Table};
use crate::shared::journal::{Journal, Outcome, Total};

fn account(owner: &str, log: Log) -> Arc<Account> {
    let mut record = Record { attachments: vec![Attachment::default()], ..Record::new(owner, [1, 2]) };
    record.attachments[0].network.options.log = log;
    Account::new(&record, Arc::new(Journal::create().unwrap().0))
}

fn file() -> OwnedFd {
    memfd_create("test", MFdFlags::MFD_CLOEXEC).unwrap()
}

fn ledger(file: &OwnedFd) -> Ledger {
    Ledger::new(Table::open(file.as_fd()).unwrap())
}

fn connection(cookie: u64) -> Connection {
    Connection { cookie, row: 0, outcome: Outcome::SwitchedOut, counted: [0; 2], details: None }
}

fn totals(account: &Account) -> [u64; 3] {
    [Total::Sent, Total::Received, Total::Uncounted].map(|total| account.total(0, total))
}

#[test]
fn bytes_count_once_across_samples_a_restart_and_the_close() {
    let (file, account, now) = (file(), account("a", Log::All), Instant::now());
    let ends = ["10.89.0.2:40000".parse().unwrap(), "[2001:db8::7]:443".parse().unwrap()];
    let details = Some(Details { program: Some((7, *b"fifteen letters\0")), ..Details::new(false, ends) });
    let mut first = ledger(&file);
    first.open(&account, Connection { details, ..connection(1) });
    first.observe(&account, connection(1), [100, 10]);
    first.observe(&account, connection(1), [150, 10]);
    assert_eq!(totals(&account), [150, 10, 0]);

    let mut second = ledger(&file);
    second.resume(&account, now);
    assert_eq!(second.close(1, Some([400, 30])).unwrap().connection.details, details);
    assert_eq!(totals(&account), [400, 30, 0]);
    assert!(second.close(1, Some([400, 30])).is_none() && second.is_empty());
}

#[test]
fn after_a_gap_only_connections_that_are_gone_are_uncounted() {
    let (account, now, mut ledger) = (account("a", Log::Denied), Instant::now(), ledger(&file()));
    (1..=3).for_each(|cookie| assert!(ledger.open(&account, connection(cookie))));
    ledger.note_gap(now);
    ledger.observe(&account, connection(1), [5, 5]);
    ledger.close(2, Some([1, 1]));
    assert_eq!(ledger.doubtful().into_values().collect::<Vec<_>>(), [1]);
    assert_eq!(ledger.expire(now + Duration::from_secs(3600)).len(), 1);
    assert_eq!((totals(&account), ledger.doubtful().len()), ([6, 6, 1], 0));
}

#[test]
fn past_the_allowance_it_listens_only_for_a_watcher_or_a_log() {
    let (quiet, logged) = (account("a", Log::Denied), account("b", Log::All));
    let (now, mut ledger) = (Instant::now(), ledger(&file()));
    assert!(ledger.wants(&quiet, 0, now) && ledger.charge(40_000, now));
    assert!(!ledger.charge(40_000, now) && !ledger.wants(&quiet, 0, now) && ledger.wants(&logged, 0, now));
    ledger.open(&logged, connection(1));
    assert!(ledger.charge(1, now));
    ledger.forget(&logged);
    ledger.watch(now);
    assert!(ledger.wants(&quiet, 0, now) && ledger.charge(1, now));

    let later = now + Duration::from_secs(3600);
    assert!(ledger.wants(&quiet, 0, later));
    quiet.miss(0);
    assert!(!ledger.wants(&quiet, 0, later));
}

#[test]
fn a_flood_hides_no_refusal_and_no_other_container() {
    let (log, flooding, other) = (ConnectionLog::default(), account("a", Log::All), account("b", Log::All));
    let admitted = (0..20_000).filter(|_| log.admits(&flooding, 0, Outcome::SwitchedOut)).count();
    assert!((1000..1500).contains(&admitted), "{admitted}");
    assert!(log.admits(&flooding, 0, Outcome::Refused(Reason::NoNode)) && log.admits(&other, 0, Outcome::SwitchedOut));
}
