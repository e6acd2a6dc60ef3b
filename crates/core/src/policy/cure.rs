//! What a user can do about a reason. `doctor`, the status and the panel all give these.

use super::Reason;

const RESTART: &str = "restart the container";

impl Reason {
    /// No network could switch these, so they are no sign of trouble: localhost, neighbours on the bridge, UDP and DNS.
    pub const USUAL: [Self; 4] = [Self::Loopback, Self::PodmanNetwork, Self::Udp, Self::Dns];
}

/// For the name of a [`Reason`] or an [`Unsupervised`](super::Unsupervised). `None` if it is as the network's options
/// ask, or depends on the program or the destination.
pub fn cure(reason: &str) -> Option<&'static str> {
    CURES.iter().find(|(name, _)| *name == reason).map(|(_, cure)| *cure)
}

pub const CURES: &[(&str, &str)] = &[
    (
        "own-firewall",
        "remove the rules that `nft list ruleset`, `ip xfrm policy` or `tc qdisc` show in the container, if speed \
         matters more than they do",
    ),
    ("podman-firewall", "remove the added rules; `podman unshare --rootless-netns nft list ruleset` shows them"),
    ("podman-route", "remove the added routes; `podman unshare --rootless-netns ip route` shows them"),
    ("pasta", "take --no-tcp, or the option that maps the address, out of pasta_options in containers.conf"),
    ("opted-out", "run it without that annotation, which can also come from `annotations` in containers.conf"),
    ("mode-off", RESTART),
    ("no-hook", "restart the container, and see that nothing passes --hooks-dir to Podman"),
    ("no-answer", RESTART),
    ("lost-listener", "restart the container; for a member of a pod, restart the pod"),
    ("own-listener", "run it with a seccomp profile that has no listenerPath and no SCMP_ACT_NOTIFY"),
    ("profile", "run it with Podman's default seccomp profile, or write its denials as conditional allows"),
    ("runtime", "run it with crun or runc"),
    ("selinux", "find the denial with `ausearch -m avc`, allow it, and restart the container"),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Unsupervised;

    #[test]
    fn each_cure_is_for_a_reason() {
        let names = Reason::ALL.iter().map(|why| why.name()).chain(Unsupervised::ALL.iter().map(|why| why.name()));
        let names: Vec<_> = names.collect();
        assert_eq!(CURES.iter().find(|(name, _)| !names.contains(name)), None);
    }
}
