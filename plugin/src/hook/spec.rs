//! The parts of an OCI runtime spec that the hook reads and writes. All else passes through.

use std::path::Path;

use bypassd_core::access::{self, Stored};
use bypassd_core::policy::{Mode, Unsealed, Unsupervised};
use bypassd_core::record::Traps;
use serde::Deserialize;
use serde_json::{Value, json};

use super::profile::Profile;

const MODE: &str = "io.bypassd.mode";

pub struct Spec(Value);

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

impl Spec {
    pub fn parse(input: &[u8]) -> Option<Self> {
        serde_json::from_slice(input).ok().filter(|spec: &Value| spec["linux"].is_object()).map(Self)
    }

    /// The path of the network namespace: `None` on the host's network, `Some(None)` if the runtime is to make one.
    pub fn network_namespace(&self) -> Option<Option<&Path>> {
        let entry = self.0["linux"]["namespaces"].as_array()?.iter().find(|entry| entry["type"] == "network")?;
        Some(entry["path"].as_str().filter(|path| !path.is_empty()).map(Path::new))
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.0["annotations"][name].as_str()
    }

    /// The mode from the annotation. A typo means off: a hook cannot report it, and off is the likeliest intent.
    pub fn mode(&self) -> Option<Mode> {
        self.annotation(MODE).map(|value| value.parse().unwrap_or(Mode::Off))
    }

    /// The lists among the annotations.
    pub(crate) fn rules(&self) -> Result<Stored, String> {
        let all = self.0["annotations"].as_object().into_iter().flatten();
        access::annotations(all.filter_map(|(name, value)| Some((&**name, value.as_str()?))))
    }

    pub(super) fn to_bytes(&self) -> Option<Vec<u8>> {
        serde_json::to_vec(&self.0).ok()
    }

    pub(super) fn root(&self) -> Option<&str> {
        self.0["root"]["path"].as_str()
    }

    pub(super) fn mount_label(&self) -> Option<String> {
        self.0["linux"]["mountLabel"].as_str().filter(|label| !label.is_empty()).map(String::from)
    }

    /// Binds a file or a directory, unless the user has mounted something there, above it or in it.
    pub(super) fn mount(&mut self, source: &Path, destination: &str, access: &str) {
        let taken = self.0["mounts"].as_array().into_iter().flatten().filter_map(|mount| mount["destination"].as_str());
        let (mut taken, own) = (taken.map(Path::new), Path::new(destination));
        if !taken.any(|other| other.starts_with(own) || own.starts_with(other)) {
            let options = ["bind", access, "nosuid", "nodev"];
            push(
                &mut self.0["mounts"],
                json!({"destination": own, "type": "bind", "source": source, "options": options}),
            );
        }
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        let mut all = self.0["process"]["env"].as_array()?.iter();
        all.find_map(|entry| entry.as_str()?.strip_prefix(name)?.strip_prefix('='))
    }

    /// One that the image or the user has set stays.
    pub(super) fn set_variable(&mut self, name: &str, value: &str) {
        if self.variable(name).is_none() {
            push(&mut self.0["process"]["env"], format!("{name}={value}").into());
        }
    }

    /// The runtime runs it once the container has its namespaces.
    pub(super) fn add_hook(&mut self, hook: Value) {
        push(&mut self.0["hooks"]["createRuntime"], hook);
    }

    /// A spec with which the runtime fails, and quotes `why`. Podman does not show what a hook prints.
    pub(crate) fn failing(mut self, why: &str) -> Option<Vec<u8>> {
        let missing = format!("/bypassd: {why}");
        self.0["mounts"] = json!([{"destination": "/tmp", "type": "bind", "source": missing, "options": ["bind"]}]);
        self.to_bytes()
    }

    /// The start of the annotation's value, if it is a typo.
    pub(crate) fn mistyped_mode(&self) -> Option<String> {
        self.annotation(MODE)
            .filter(|value| value.parse::<Mode>().is_err())
            .map(|value| value.chars().take(64).collect())
    }

    /// The handler, such as `krun`, with which crun runs the container in place of an `exec`.
    pub fn handler(&self) -> Option<&str> {
        self.annotation("run.oci.handler")
    }

    pub fn net_admin(&self) -> bool {
        let bounding = self.0["process"]["capabilities"]["bounding"].as_array();
        bounding.is_some_and(|capabilities| capabilities.iter().any(|capability| capability == "CAP_NET_ADMIN"))
    }

    /// Why the profile cannot take the traps, with or without those for `accept`. The daemon may ask for either.
    pub fn obstacle(&self) -> Option<Unsupervised> {
        [Traps::default(), Traps { accept: true, ..Traps::default() }]
            .iter()
            .find_map(|&traps| self.profile(traps).err())
    }

    /// Whether the profile can take the traps for `local=sockmap`. If not, the container loses only that option.
    pub fn takes_stream_traps(&self) -> bool {
        self.profile(Traps { accept: true, stream: true, ..Traps::default() }).is_ok()
    }

    /// Why the container's host sockets cannot be sealed, whichever other traps the daemon asks for.
    pub fn unsealed(&self) -> Option<Unsealed> {
        let fits = |accept, stream| self.profile(Traps { accept, stream, seal: true, ..Traps::default() }).is_ok();
        let fits = fits(false, false) && fits(true, self.takes_stream_traps());
        self.own_profile().ok().and_then(|own| own.unsealed()).or((!fits).then_some(Unsealed::Profile))
    }

    pub(crate) fn selinux_label(&self) -> Option<&str> {
        self.0["process"]["selinuxLabel"].as_str().filter(|label| !label.is_empty())
    }

    fn profile(&self, traps: Traps) -> Result<Profile, Unsupervised> {
        self.own_profile()?.trapping(traps)
    }

    fn own_profile(&self) -> Result<Profile, Unsupervised> {
        let mut annotations = self.0["annotations"].as_object().into_iter().flat_map(|all| all.keys());
        if annotations.any(|name| name.starts_with("run.oci.seccomp.")) {
            return Err(Unsupervised::OwnListener);
        }
        // crun loads this ready-made filter, and ignores the profile.
        if self.annotation("run.oci.seccomp_bpf_data").is_some() {
            return Err(Unsupervised::Profile);
        }
        let own = Option::<Profile>::deserialize(&self.0["linux"]["seccomp"]).map_err(|_| Unsupervised::Profile)?;
        Ok(own.unwrap_or_else(Profile::unconfined))
    }

    /// Returns the spec with the traps added. The runtime will send the seccomp listener to `socket`.
    pub fn supervised(mut self, traps: Traps, socket: &Path, owner: &str) -> Option<Vec<u8>> {
        let mut profile = self.profile(traps).ok()?;
        profile.listener_path = socket.to_str()?.to_owned();
        profile.listener_metadata = owner.to_owned();
        self.0["linux"]["seccomp"] = serde_json::to_value(profile).ok()?;
        self.to_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotated(name: &str, value: &str) -> Spec {
        Spec(json!({"linux": {}, "annotations": {name: value}}))
    }

    #[test]
    fn the_annotation_is_taken_in_any_case_and_nonsense_means_off() {
        assert_eq!(annotated(MODE, "Egress").mode(), Some(Mode::Egress));
        assert_eq!(annotated(MODE, "OFF").mode(), Some(Mode::Off));
        assert_eq!(annotated(MODE, "false").mode(), Some(Mode::Off));
        assert_eq!(annotated("other", "off").mode(), None);
    }

    #[test]
    fn cruns_annotations_for_a_listener_or_a_filter_are_obstacles() {
        assert_eq!(annotated("run.oci.seccomp.receiver", "/s").obstacle(), Some(Unsupervised::OwnListener));
        assert_eq!(annotated("run.oci.seccomp_bpf_data", "AA==").obstacle(), Some(Unsupervised::Profile));
        assert_eq!(annotated("run.oci.keep_original_groups", "1").obstacle(), None);
    }

    #[test]
    fn the_three_kinds_of_network_namespace_are_told_apart() {
        let with = |entry| Spec(json!({"linux": {"namespaces": [{"type": "pid"}, entry]}}));
        assert_eq!(with(json!({"type": "ipc"})).network_namespace(), None);
        assert_eq!(with(json!({"type": "network"})).network_namespace(), Some(None));
        assert_eq!(with(json!({"type": "network", "path": "/n"})).network_namespace(), Some(Some(Path::new("/n"))));
    }

    #[test]
    fn only_the_profile_changes() {
        let spec = json!({"linux": {"future": -1}, "process": {"rlimits": [{"hard": u64::MAX}]}});
        let output = Spec(spec.clone()).supervised(Traps::default(), Path::new("/s.sock"), "infra").unwrap();
        let mut output: Value = serde_json::from_slice(&output).unwrap();
        let profile = output["linux"].as_object_mut().unwrap().remove("seccomp").unwrap();
        assert_eq!([&profile["listenerPath"], &profile["listenerMetadata"]], ["/s.sock", "infra"]);
        assert_eq!(output, spec);
    }
}
