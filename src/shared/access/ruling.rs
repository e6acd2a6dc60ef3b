//! What a policy has decided on one connection or lookup, in words for the log and for `explain`.

use bypassd_core::access::Verdict;
use bypassd_core::log::{Event, LogRecord};
use bypassd_core::policy::Reason;

#[derive(Clone, Debug)]
pub(crate) struct Ruling {
    pub(crate) allowed: bool,
    /// The policy only audits.
    pub(crate) audit: bool,
    pub(crate) reason: Reason,
    pub(crate) network: String,
    /// Such as `deny=private`, or `not in allow`. For another reason than the policy, the cause and the cure.
    pub(crate) rule: String,
    pub(crate) name: Option<String>,
    /// The rule that would allow it, if the network's own allow list lacks one.
    pub(crate) suggestion: Option<String>,
}

impl Ruling {
    /// `None` if no list has had a say.
    pub(super) fn describe(verdict: Verdict<'_>, is_annotation: bool) -> Option<String> {
        let ((kind, rule), origin) = (verdict.by?, if is_annotation { "annotation " } else { "" });
        Some(rule.map_or_else(
            || format!("not in {origin}{}", kind.name()),
            |rule| format!("{origin}{}={rule}", kind.name()),
        ))
    }

    pub(crate) fn refuses(&self) -> bool {
        !self.allowed && !self.audit
    }

    /// The first that refuses, or else the first that would.
    pub(crate) fn strictest(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        all.into_iter().min_by_key(|ruling| (ruling.allowed, ruling.audit))
    }

    /// Completes the record of a refusal.
    pub(crate) fn record(self, refusal: LogRecord) -> LogRecord {
        let (event, verdict) = if self.audit { (Event::Audit, "audit") } else { (Event::Refused, "refused") };
        let Self { network, rule, name, suggestion, .. } = self;
        LogRecord {
            event,
            verdict: Some(verdict.into()),
            network: Some(network),
            rule: Some(rule),
            name,
            suggestion,
            ..refusal
        }
    }
}
