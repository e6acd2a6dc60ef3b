//! One rule of an OCI seccomp profile.

use serde::{Deserialize, Serialize};

use crate::podman::networks::{Rest, nullable};

pub(crate) const ALLOW: &str = "SCMP_ACT_ALLOW";
pub(crate) const NOTIFY: &str = "SCMP_ACT_NOTIFY";
pub(crate) const LOG: &str = "SCMP_ACT_LOG";

const EQUAL: &str = "SCMP_CMP_EQ";
const MASKED: &str = "SCMP_CMP_MASKED_EQ";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Rule {
    #[serde(deserialize_with = "nullable")]
    pub(crate) names: Vec<String>,
    pub(crate) action: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) errno_ret: Option<u32>,
    #[serde(default, deserialize_with = "nullable", skip_serializing_if = "Vec::is_empty")]
    pub(crate) args: Vec<Condition>,
    #[serde(flatten)]
    rest: Rest,
}

/// For a masked comparison, `value` is the mask and `value_two` what the masked argument must be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Condition {
    pub(crate) index: u32,
    value: u64,
    #[serde(default)]
    value_two: u64,
    op: String,
}

impl Condition {
    pub(crate) fn equal(index: u32, value: u64) -> Self {
        Self { index, value, value_two: 0, op: EQUAL.into() }
    }

    pub(crate) fn masked(index: u32, mask: u64, value: u64) -> Self {
        Self { index, value: mask, value_two: value, op: MASKED.into() }
    }

    pub(crate) fn at_least(index: u32, value: u64) -> Self {
        Self { index, value, value_two: 0, op: "SCMP_CMP_GE".into() }
    }

    pub(crate) fn always(index: u32) -> Self {
        Self::at_least(index, 0)
    }
}

impl Rule {
    pub(crate) fn new(name: &str, action: &str, args: Vec<Condition>) -> Self {
        Self { names: vec![name.into()], action: action.into(), args, ..Self::default() }
    }

    pub(crate) fn allows(&self) -> bool {
        self.action == ALLOW
    }

    pub(crate) fn is_conditional(&self) -> bool {
        !self.args.is_empty()
    }

    /// The value that the first argument must have, if that is the only condition.
    pub(crate) fn first_argument(&self) -> Option<u64> {
        match &self.args[..] {
            [only] if *only == Condition::equal(0, only.value) => Some(only.value),
            _ => None,
        }
    }

    /// This rule for one of its names, as rules whose conditions must all hold.
    /// Once two conditions are on the same argument, crun and runc make a rule of each.
    pub(crate) fn only(&self, name: &str) -> Vec<Self> {
        // libseccomp drops a comparison under an empty mask.
        let counts = |condition: &Condition| condition.op != MASKED || condition.value != 0;
        let with = |args: Vec<Condition>| Self {
            names: vec![name.into()],
            action: self.action.clone(),
            errno_ret: self.errno_ret,
            args: args.into_iter().filter(counts).collect(),
            rest: self.rest.clone(),
        };
        let repeats = |(at, one): (usize, &Condition)| self.args[..at].iter().any(|other| other.index == one.index);
        match self.args.iter().enumerate().any(repeats) {
            true => self.args.iter().map(|condition| with(vec![condition.clone()])).collect(),
            false => vec![with(self.args.clone())],
        }
    }

    /// Splits the rule by one bit of an argument: with the bit set it notifies, and otherwise it keeps its action.
    /// Returns `None` if the rule has a condition on that argument that cannot be combined with ours in one mask.
    pub(crate) fn split(&self, index: u32, bit: u64) -> Option<Vec<Self>> {
        let (mask, wanted) = match self.args.iter().find(|condition| condition.index == index) {
            None => (0, 0),
            Some(own) if own.op == MASKED => (own.value, own.value_two & own.value),
            Some(own) if own.op == EQUAL => (u64::MAX, own.value),
            Some(_) => return None,
        };
        let parts = [(bit, NOTIFY), (0, self.action.as_str())];
        let possible = parts.into_iter().filter(|(state, _)| state & mask == wanted & bit);
        let part = |(state, action): (u64, &str)| {
            let mut part = Self { action: action.into(), ..self.clone() };
            part.args.retain(|condition| condition.index != index);
            part.args.push(Condition::masked(index, mask | bit, wanted | state));
            part
        };
        Some(possible.map(part).collect())
    }
}
