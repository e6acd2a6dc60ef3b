//! What a policy reads: a user's rules, and a container's DNS messages and packets.

use bypassd_core::access::dns::{Question, ResponseCode};
use bypassd_core::access::packet::Packet;
use bypassd_core::access::parse_rules;

/// A list or a file of rules.
pub fn rules(input: &[u8]) -> bool {
    let parsed: Vec<_> = parse_rules(&String::from_utf8_lossy(input)).collect();
    for rule in parsed.iter().flatten() {
        let again: Vec<_> = parse_rules(&format!("{rule:#}")).collect();
        assert_eq!(again, [Ok(rule.clone())], "its stored spelling means the same");
    }
    parsed.iter().all(Result::is_ok)
}

/// A container's query, or an upstream server's reply to the question that it repeats.
pub fn dns(input: &[u8]) -> bool {
    let mut query = input.to_vec();
    query.get_mut(2).into_iter().for_each(|flags| *flags &= 0x7f);
    let Some(question) = Question::parse(&query) else { return false };
    let upstream = Question::parse(&question.upstream(0)).map(|sent| sent.name);
    assert!(upstream.is_none_or(|name| name == question.name), "only the name that was judged goes upstream");
    assert!(question.fail(ResponseCode::NXDomain).len() <= 512);
    if let Some(answer) = question.answer(u16::from_be_bytes([input[0], input[1]]), input) {
        assert!(question.relay(answer, false).len() <= 1232);
    }
    true
}

/// The start of a queued packet.
pub fn packet(input: &[u8]) -> bool {
    let parsed = Packet::parse(input);
    if let Some(Packet::Of(flow)) = parsed {
        assert_eq!(flow.to.ip(), flow.to.ip().to_canonical(), "no mapped address gets past a rule");
    }
    parsed.is_some()
}
