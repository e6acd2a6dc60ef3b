//! What a supervisor knows of the programs that call it: their threads, descriptor tables and Landlock rules.

mod epolls;
mod landlock;
mod repeats;
mod search;
mod tables;
mod task;
mod tasks;

pub use epolls::{CREATION, Watch};
pub use landlock::Landlock;
pub use repeats::PendingReply;
pub use task::Task;
pub use tasks::Tasks;
