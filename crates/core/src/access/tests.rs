//! The grammar, and the decision against a model that tries every rule in turn.

use std::net::IpAddr;

use hickory_proto::op::{Message, Query};
use hickory_proto::rr::rdata::CNAME;
use hickory_proto::rr::{Name, RData, Record, RecordType};
use proptest::prelude::*;
use proptest::sample::select;

use super::dns::Question;
use super::packet::Packet;
use super::*;
use crate::ports::Transport;

#[test]
fn a_rule_as_it_is_typed_has_one_spelling() {
    for (typed, stored) in [
        ("PyPI.org.:443", "pypi.org:443"),
        ("https://user@Files.Example/a/b?c=d", "files.example:443"),
        ("ssh://git@[2001:db8::7]/x", "[2001:db8::7]:22"),
        ("*.Bücher.example:80-90/UDP", "*.xn--bcher-kva.example:80-90/udp"),
        ("10.1.2.3/8:53/tcp", "10.0.0.0/8:53"),
        ("::ffff:192.0.2.7", "192.0.2.7"),
        ("[fd00::]/8:1", "[fd00::/8]:1"),
        ("[2001:db8::7]", "2001:db8::7"),
        ("2001:db8::7:443", "2001:db8::7:443"),
        ("Private/udp", "private/udp"),
        ("my_db~99", "my_db~99"),
        ("*:25", "*:25"),
    ] {
        let rule: Rule = typed.parse().unwrap();
        assert_eq!((format!("{rule:#}").as_str(), stored.parse()), (stored, Ok(rule)));
    }
}

#[test]
fn a_bad_rule_is_named_with_its_line_and_the_cure() {
    for (typed, cure) in [
        (".example.com", "write *.example.com"),
        ("a.*.com", "only at the start"),
        ("10.0.0.256", "no name or address"),
        ("10.1", "no name or address"),
        ("example.com/path", "no name or address"),
        ("example.com:0", "such as pypi.org:443"),
        ("example.com:https", "such as pypi.org:443"),
        ("smb://example.com", "no port"),
    ] {
        let (line, why) =
            parse_rules(&format!("# mine\r\n\r\na.example, {typed} # why")).find_map(Result::err).unwrap();
        assert!(line == 3 && why.contains(typed) && why.contains(cure), "{why}");
    }
}

#[test]
fn too_many_rules_are_refused() {
    let rules =
        |count: usize| (0..count as u32).map(|n| std::net::Ipv4Addr::from(n).to_string()).collect::<Vec<_>>().join(",");
    let parse = |count| Policy::parse(&[("deny".into(), rules(count))].into());
    assert!(parse(MAX_RULES).is_ok() && parse(MAX_RULES + 1).unwrap_err().contains("at most 200000"));
}

#[test]
fn a_ban_does_not_shorten_a_rule_and_an_emptied_allow_list_allows_nothing() {
    let mut policy =
        Policy::parse(&[("deny".into(), "a~5,a,b~5,b~9".into()), ("allow".into(), "c".into())].into()).unwrap();
    assert_eq!((policy.stored(|_| true)["deny"].as_str(), policy.next_end()), ("a,b~9", Some(9)));
    assert_eq!(policy.remove(Kind::Allow, |_| true), 1);
    assert!(!Policy::parse(&policy.stored(|_| true)).unwrap().judge_name("c").allowed);
}

const NAMES: [&str; 6] = ["db", "example", "a.example", "b.example", "x.a.example", "xa.example"];
const ADDRESSES: [&str; 6] = ["10.0.0.1", "10.0.1.1", "192.0.2.1", "169.254.1.2", "2001:db8::1", "fd00::1"];
const RANGES: [&str; 6] = ["10.0.0.0/24", "10.0.0.0/8", "0.0.0.0/0", "192.0.2.1", "[2001:db8::/32]", "[fd00::1]"];
const OTHERS: [&str; 5] = ["*", "private", "public", "*.example", "*.a.example"];

fn list() -> impl Strategy<Value = Option<Vec<(&'static str, &'static str)>>> {
    let rule =
        (select([&NAMES[..], &RANGES, &OTHERS].concat()), select(&["", ":80", ":80-443", ":80/udp", "/udp"][..]));
    proptest::option::of(proptest::collection::vec(rule, 0..5))
}

/// Whether a rule, as text, is for this peer.
fn model_matches((host, rest): (&str, &str), peer: Peer<'_>, allows: bool) -> bool {
    let mut names = peer.names.iter().filter(|name| name.opens || !allows).map(|name| &*name.name);
    let is_private = !matches!(&*peer.address.to_string(), "192.0.2.1" | "2001:db8::1");
    let bare = host.trim_matches(['[', ']']);
    let has_host = match (host, bare.parse::<ipnet::IpNet>()) {
        ("*", _) => true,
        ("private" | "public", _) => !peer.is_neighbour && is_private == (host == "private"),
        (_, Ok(range)) => range.contains(&peer.address),
        _ if host.starts_with('*') => names.any(|name| name.ends_with(&host[1..])),
        _ => names.any(|name| name == host) || bare == peer.address.to_string(),
    };
    let (tcp, udp) = (peer.transport == Some(Transport::Tcp), peer.transport == Some(Transport::Udp));
    has_host
        && match rest {
            "" => true,
            ":80" => tcp && peer.port == 80,
            ":80-443" => tcp && (80..=443).contains(&peer.port),
            ":80/udp" => udp && peer.port == 80,
            _ => udp,
        }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn the_decision_is_that_of_a_naive_model(
        (allow, deny, inbound) in (list(), list(), any::<bool>()),
        names in proptest::collection::vec((select(&NAMES[..]), any::<bool>()), 0..3),
        (address, is_neighbour) in (select(&ADDRESSES[..]), any::<bool>()),
        (transport, port) in (select(&[None, Some(Transport::Tcp), Some(Transport::Udp)][..]), select(&[79, 80, 443, 444][..])),
    ) {
        let text = |list: &Vec<(&str, &str)>| list.iter().map(|(host, rest)| format!("{host}{rest} ")).collect::<String>();
        let suffix = if inbound { "_from" } else { "" };
        let lists = [("allow", &allow), ("deny", &deny)].into_iter();
        let policy = Policy::parse(&lists.filter_map(|(name, list)| Some((format!("{name}{suffix}"), text(list.as_ref()?)))).collect()).unwrap();
        let names: Vec<_> = names.into_iter().map(|(name, opens)| PeerName { name: name.into(), opens }).collect();
        let peer = Peer { address: address.parse().unwrap(), names: &names, transport, port, is_neighbour };

        let is_name = |(host, _): &(&str, &str)| NAMES.contains(host) || host.starts_with("*.");
        let governs = allow.as_ref().filter(|list| !is_neighbour || (inbound && list.iter().any(is_name)));
        let expected = !deny.iter().flatten().any(|&rule| model_matches(rule, peer, false))
            && governs.is_none_or(|list| list.iter().any(|&rule| model_matches(rule, peer, true)));
        prop_assert_eq!(policy.judge(inbound, peer).allowed, expected);
        prop_assert!(policy.judge(!inbound, peer).allowed && (expected || policy.may_refuse(inbound, peer)));
        prop_assert_eq!(Policy::parse(&policy.stored(|_| true)), Ok(policy));
    }
}

fn question(name: Name) -> Question {
    Question::parse(&Message::query().add_query(Query::query(name, RecordType::A)).to_vec().unwrap()).unwrap()
}

#[test]
fn a_dot_inside_a_label_does_not_put_a_name_below_an_allowed_one() {
    let policy = Policy::parse(&[("allow".into(), "*.pypi.org".into())].into()).unwrap();
    let is_allowed = |labels: &[&[u8]]| {
        policy.judge_name(&question(Name::from_labels(labels.iter().copied()).unwrap()).name).allowed
    };
    assert!(is_allowed(&[b"X", b"PyPI", b"org"]) && !is_allowed(&[b"x.pypi", b"org"]));
}

#[test]
fn only_the_addresses_at_the_end_of_the_chain_count() {
    let [asked, alias, other] =
        ["a.example.", "cdn.example.", "other.example."].map(|name| Name::from_ascii(name).unwrap());
    let (question, address) = (question(asked.clone()), IpAddr::from([192, 0, 2, 7]));
    let mut reply = Message::from_vec(&question.upstream(7)).unwrap().into_response();
    reply.answers = vec![
        Record::from_rdata(other, 1, IpAddr::from([192, 0, 2, 8]).into()),
        Record::from_rdata(alias.clone(), 1, address.into()),
        Record::from_rdata(asked, 1, RData::CNAME(CNAME(alias))),
    ];
    let answer = question.answer(7, &reply.to_vec().unwrap()).unwrap();
    assert_eq!((answer.aliases, answer.addresses), (vec!["cdn.example".into()], vec![address]));
    assert!(question.answer(8, &reply.to_vec().unwrap()).is_none());
}

#[test]
fn an_extension_header_hides_no_port() {
    let packet = [&[0x60, 0, 0, 0, 0, 12, 60, 64][..], &[1; 32], &[6, 0, 0, 0, 0, 0, 0, 0], &[0, 9, 1, 187]].concat();
    assert!(matches!(Packet::parse(&packet), Some(Packet::Of(flow)) if (flow.protocol, flow.to.port()) == (6, 443)));
    assert_eq!(Packet::parse(&packet[..packet.len() - 1]), None);
}

#[test]
fn bindings_are_bounded_and_keep_the_newest() {
    let (mut bindings, name) = (Bindings::default(), PeerName { name: "a".into(), opens: true });
    for number in 0..200_000u32 {
        bindings.bind(number.to_be_bytes().into(), name.clone(), |_| false);
    }
    assert!(bindings.all().count() <= 1 << 16 && bindings.names(199_999u32.to_be_bytes().into()) == [name]);
}
