//! What a supervisor knows of the programs that call it: their threads, descriptor tables and Landlock rules.

mod epolls;
mod landlock;
mod repeats;
mod search;
mod tables;
mod task;
mod tasks;

pub(crate) use epolls::Watch;
pub(crate) use landlock::Landlock;
pub(crate) use repeats::PendingReply;
pub(crate) use task::Task;
pub(crate) use tasks::{LockedTask, Tasks};
