//! `bypassctl policy`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use bypassd_core::access::{Kind, Rule};
use bypassd_dbus::{ListedPolicy, ListedRule};
use bypassd_ipc::journald::Query;
use bypassd_ipc::rule_files;
use clap::{Args, ValueEnum};
use jiff::{Span, SpanRelativeTo};
use serde::Serialize;
use serde_json::json;

use crate::text::{table, time};
use crate::{Output, client, show};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Action {
    Allow,
    Deny,
    #[value(alias = "allow_from")]
    AllowFrom,
    #[value(alias = "deny_from")]
    DenyFrom,
    Remove,
    Enforce,
    Audit,
}

#[derive(Args)]
pub(crate) struct PolicyArguments {
    /// A bypass network
    network: String,
    /// Add the rules to a list, or remove them. Under audit, refusals are only logged
    #[arg(ignore_case = true)]
    action: Option<Action>,
    /// HOST[:PORT[-PORT]][/udp], or @FILE. HOST is an address, a range, a name, *.name, private, public or *
    #[arg(value_name = "RULE")]
    rules: Vec<String>,
    /// Remove the new rules after this time, such as 30m, 1h or 7d. A negative one never ends
    #[arg(long = "for", value_name = "TIME", value_parser = seconds, allow_hyphen_values = true)]
    seconds: Option<u64>,
    /// Remove the rules only from this list
    #[arg(long, value_name = "LIST")]
    only: Option<String>,
    /// Print the rules that would allow what the log has as refused for want of one
    #[arg(long, conflicts_with = "action")]
    suggest: bool,
    /// With --suggest, read the log only from this time on
    #[arg(long, value_name = "TIME", requires = "suggest", allow_hyphen_values = true)]
    since: Option<String>,
}

/// 0 stands for no end. A bare number counts seconds.
fn seconds(text: &str) -> Result<u64, &'static str> {
    let span =
        || text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok().map(|time| time.as_secs());
    let seconds = text.parse().ok().or_else(span).filter(|&seconds: &i64| seconds != 0);
    seconds.map(|seconds| seconds.max(0) as u64).ok_or("it is not a time such as 90s, 30m, 1h or 7d")
}

fn render(ListedPolicy { mode, lists, rules }: &ListedPolicy) -> String {
    if lists.is_empty() {
        return "The network has no policy, so all is allowed.".into();
    }
    let end = |until: u64| if until == 0 { String::new() } else { time(until.saturating_mul(1_000_000)) };
    let rows = rules.iter().map(|ListedRule { list, rule, until }| [list.clone(), rule.clone(), end(*until)]);
    let empty = lists
        .iter()
        .filter(|(_, count)| **count == 0)
        .map(|(list, _)| [list.clone(), "(nothing)".into(), String::new()]);
    let effect =
        if mode == "audit" { "only audits: it refuses nothing, and logs what it would" } else { "is enforced" };
    format!("The policy {effect}.\n\n{}", table(["LIST", "RULE", "UNTIL"], empty.chain(rows)))
}

#[derive(Default, Serialize)]
struct Suggestions {
    allow: BTreeSet<String>,
    allow_from: BTreeSet<String>,
}

/// A name that was also connected to is suggested only with its ports.
fn suggest(network: &str, since: Option<&str>) -> Result<Suggestions> {
    let status = client::status()?;
    let name = status.networks.iter().find(|found| found.id.starts_with(network)).map_or(network, |found| &found.name);
    let name = if status.networks.iter().any(|found| found.name == network) { network } else { name };
    let present: ListedPolicy = client::call("GetPolicy", json!({"network": name}))?;
    let (mut found, mut looked_up) = (Suggestions::default(), BTreeSet::new());
    for record in (Query { network: Some(name), since, ..Query::default() }).run()? {
        let record = record?;
        match (record.protocol.as_deref(), record.direction.as_deref()) {
            (Some("dns"), _) => looked_up.extend(record.suggestion),
            (_, Some("in")) => found.allow_from.extend(record.suggestion),
            _ => found.allow.extend(record.suggestion),
        }
    }
    let listed = |kind: Kind| present.rules.iter().filter(move |rule| rule.list == kind.name()).map(|rule| &rule.rule);
    for rule in found.allow.iter().cloned().chain(listed(Kind::Allow).cloned()).flat_map(|rule| rule.parse::<Rule>()) {
        looked_up.remove(&rule.host.to_string());
    }
    found.allow.extend(looked_up);
    listed(Kind::Allow).for_each(|rule| _ = found.allow.remove(rule));
    listed(Kind::AllowFrom).for_each(|rule| _ = found.allow_from.remove(rule));
    Ok(found)
}

/// It can be given back as `allow @FILE`.
fn render_suggestions(Suggestions { allow, allow_from }: &Suggestions) -> String {
    let lines: Vec<_> =
        allow.iter().cloned().chain(allow_from.iter().map(|rule| format!("# allow-from {rule}"))).collect();
    if lines.is_empty() { "# The log has nothing that wants a rule.".into() } else { lines.join("\n") }
}

pub(crate) fn run(output: Output, arguments: PolicyArguments) -> Result<()> {
    let PolicyArguments { network, action, rules, seconds, only, suggest: suggests, since } = arguments;
    let is_addition = matches!(action, Some(Action::Allow | Action::Deny | Action::AllowFrom | Action::DenyFrom));
    ensure!(seconds.is_none() || is_addition, "--for goes with allow, deny, allow-from and deny-from");
    ensure!(only.is_none() || action == Some(Action::Remove), "--only goes with remove");
    let Some(action) = action else {
        return match suggests {
            true => output.print(&suggest(&network, since.as_deref())?, render_suggestions),
            false => output.print(&client::call("GetPolicy", json!({"network": network}))?, render),
        };
    };
    let (word, rules) =
        (action.to_possible_value().context("no such action")?, rules.iter().map(|rule| rule_files::anchor(rule)));
    let (word, rules) = (word.get_name(), rules.collect::<Vec<_>>());
    ensure!(
        rules.iter().map(|rule| rule.len() + 4).sum::<usize>() < 60_000,
        "give this many rules in a file, as @FILE"
    );
    let (method, parameters) = match action {
        Action::Enforce | Action::Audit => {
            ensure!(rules.is_empty(), "{word} takes no rule");
            ("SetPolicyMode", json!({"network": network, "mode": word}))
        }
        _ if rules.is_empty() => anyhow::bail!("{word} needs a rule, such as pypi.org:443 or 192.0.2.0/24"),
        Action::Remove => ("RemoveRules", json!({"network": network, "list": only, "rules": rules})),
        _ => ("AddRules", json!({"network": network, "list": word, "rules": rules, "seconds": seconds})),
    };
    output.print(&client::call(method, parameters)?, |notices| {
        show::notices(&format!("The policy of {network} is changed."), notices)
    })
}
