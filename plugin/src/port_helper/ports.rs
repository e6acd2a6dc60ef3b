//! Works out what `bypassctl publish` and `unpublish` do to a container's ports. No I/O.

use std::collections::{HashMap, HashSet};

use bypassd_core::ports::{MAX_PORTS, PublishedPort, parse_mappings, parse_selectors};

/// The ports to open. One that is there already is left out, so that a request can be repeated.
pub(crate) fn to_open(open: &[PublishedPort], mappings: &[String]) -> Result<Vec<PublishedPort>, String> {
    let key = |port: &PublishedPort| (port.transport, port.mapping.host);
    let (mut taken, mut new): (HashMap<_, _>, _) = (open.iter().map(|port| (key(port), *port)).collect(), Vec::new());
    for port in parse_mappings(mappings)? {
        match Some(port).filter(|port| port.mapping.host.port() != 0).and_then(|port| taken.insert(key(&port), port)) {
            None => new.push(port),
            Some(other) if other == port => {}
            Some(other) => {
                return Err(format!("{port} needs the port that {other} has; unpublish that, or take another"));
            }
        }
    }
    if open.len() + new.len() > MAX_PORTS {
        return Err(format!("a container can have at most {MAX_PORTS} published ports"));
    }
    Ok(new)
}

pub(crate) fn to_close(open: &[PublishedPort], selectors: &[String]) -> Result<HashSet<PublishedPort>, String> {
    let mut found = HashSet::new();
    for selector in parse_selectors(selectors)? {
        let mut matching = open.iter().filter(|port| selector.matches(port)).peekable();
        matching.peek().ok_or_else(|| {
            format!(
                "{} is not published; give the host's port, with /udp for UDP, as `bypassctl status` lists it",
                selector.text
            )
        })?;
        found.extend(matching);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> [String; 1] {
        [text.to_owned()]
    }

    #[test]
    fn a_mapping_may_be_repeated_but_not_contradicted() {
        let open = parse_mappings(&words("80:8000")).unwrap();
        assert_eq!(to_open(&open, &words("80:8000 81:8000 81:8000 53 53")), parse_mappings(&words("81:8000 53 53")));
        assert!(to_open(&open, &words("81:1 80:1")).unwrap_err().starts_with("80:1 needs the port that 80:8000 has"));
        assert!(to_open(&open, &words("81:1 81:2")).is_err());
    }

    #[test]
    fn each_selector_has_to_match() {
        let open = parse_mappings(&words("80:8000 81:8000/udp")).unwrap();
        assert_eq!(to_close(&open, &words("80 81/udp")).unwrap().len(), 2);
        assert!(to_close(&open, &words("80 81")).unwrap_err().starts_with("81 is not published"));
    }
}
