//! The last part of handling a call, which a receiver does without the supervisor's lock. Answering hands the caller
//! this thread's core, so a lock that was held meanwhile would hold up the receivers on other cores.

use super::call::Call;
use super::connect::Step;
use super::process::LockedTask;

#[must_use]
pub(crate) struct Answer {
    call: Call,
    /// `None` if nothing is known of the caller.
    task: Option<LockedTask>,
    step: Step,
}

impl Answer {
    pub(crate) fn new(call: Call, task: Option<LockedTask>, step: Step) -> Self {
        Self { call, task, step }
    }

    pub(crate) fn is_switch(&self) -> bool {
        matches!(self.step, Step::Switch(_))
    }

    /// Gives the call back if it has to be handled once more.
    pub(crate) fn give(self) -> Option<Call> {
        let reply = match self.step {
            Step::Reply(reply) => Some(reply),
            Step::Switch(switch) => switch.run(&self.call, self.task.as_deref().expect("a switch has a caller")),
        };
        match (reply, self.task) {
            (None, _) => return Some(self.call),
            (Some(reply), Some(task)) => task.answer(&self.call, reply),
            (Some(reply), None) => _ = self.call.answer(reply),
        }
        None
    }
}
