//! The command line of `bypassctl`. The help, the man pages and the shell completions are all generated from it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use bypassd_core::policy::Mode;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::policy::PolicyArguments;

/// Show and steer bypassd, host-speed TCP for rootless Podman containers
///
/// Run it as the user who runs the containers. With no command, it shows the status. A network or a container is
/// given by name, by ID, or by the start of an ID.
#[derive(Parser)]
#[command(name = "bypassctl", version)]
pub(crate) struct Cli {
    /// Print JSON, one line for each result
    #[arg(long, global = true, display_order = 100)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Option<Command>,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show networks and containers, and why connections were not switched
    Status {
        /// Only this container, with the cure if it is not being switched
        container: Option<String>,
    },
    /// List the open connections that are switched or relayed, and the clients of UDP ports
    ///
    /// Those on the bridge are not listed: `ss` in the container shows them.
    Connections {
        /// Only this container's
        container: Option<String>,
    },
    /// Publish ports of a running container or pod
    ///
    /// All of them are opened, or none. They stay until the container stops, and `podman port` does not know of them.
    Publish {
        /// The container, or the pod
        container: String,
        /// As for `podman run -p`, such as 8443:443, 127.0.0.1:5353:53/udp or 8000-8009:8000-8009
        #[arg(value_name = "MAPPING", required = true)]
        mappings: Vec<String>,
    },
    /// Close published ports of a running container or pod
    ///
    /// Open TCP connections go on. A port that was given with -p is back when the container next starts.
    Unpublish {
        /// The container, or the pod
        container: String,
        /// The host's side, such as 8443 or 127.0.0.1:5353/udp
        #[arg(value_name = "[IP:]PORT[/udp]", required = true)]
        ports: Vec<String>,
    },
    /// Print the connection log
    ///
    /// It holds refusals, and with a network's option log=all every connection. The records are in the user's journal.
    Log {
        /// Only this container's, which need not run any more
        container: Option<String>,
        /// Go on printing new records. Without --since, begin with the last 10
        #[arg(short, long)]
        follow: bool,
        /// Such as 1h, yesterday or "2026-01-31 18:00"
        #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
        since: Option<String>,
    },
    /// Show or change where a network's containers may connect, and who may connect to them
    ///
    /// A change holds at once, resets the connections that it forbids, and outlives reboots. Once there is an allow
    /// list, all else is refused. A deny list wins over it.
    Policy(PolicyArguments),
    /// Write the plain text of a container's inspected connections, for Wireshark, tshark or Suricata
    Capture {
        /// A running container on a network with -o inspect=RULES
        container: String,
        /// The pcapng file, or - for a pipe
        #[arg(short, long, value_name = "FILE")]
        write: std::path::PathBuf,
    },
    /// Print the certificate of the authority that signs a network's inspected connections
    Ca {
        /// A network with -o inspect=RULES
        network: String,
    },
    /// List the hosts of multinode networks
    ///
    /// This is what the daemon last heard from Consul, and whether each node's port answers now.
    #[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
    Nodes {
        /// Only this network's
        network: Option<String>,
        #[command(subcommand)]
        action: Option<NodeAction>,
    },
    /// List the TCP ports on which containers of multinode networks listen, on all live nodes
    Endpoints {
        /// Only this network's
        network: Option<String>,
        /// Only those that have this text in a name or in their address
        #[arg(short, long, value_name = "TEXT")]
        filter: Option<String>,
    },
    /// Print changes as they happen
    ///
    /// It begins with all that exists, and does so again after a restart of the daemon.
    Monitor,
    /// Show each container's rates, busiest first
    Top {
        /// The time between two samples
        #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
        interval: Duration,
        /// End after this many tables
        #[arg(short = 'n', long)]
        count: Option<u64>,
    },
    /// Say whether a connection would be switched, which way it would take, and why
    ///
    /// Nothing is sent to the destination. What depends on the socket itself, such as its options, cannot be foreseen.
    Explain {
        /// The container that would connect, or with --from accept
        container: String,
        /// Such as db:5432, 192.0.2.7:443 or [2001:db8::7]:443. With --from, a published port
        #[arg(value_name = "HOST:PORT", required_unless_present = "from")]
        destination: Option<String>,
        /// Explain a client with this address instead
        #[arg(long, value_name = "ADDRESS")]
        from: Option<String>,
    },
    /// Set the mode of a network, or cap that of a container
    ///
    /// It holds at once for new connections; open ones stay as they are. A network's mode outlives reboots, and a
    /// container's ends when it stops. A container that started under a lower mode may need a restart, and is named
    /// if so.
    SetMode {
        /// The name is that of a container
        #[arg(short, long)]
        container: bool,
        /// The network, or the container
        #[arg(value_name = "NETWORK")]
        name: String,
        /// What is switched: nothing, outbound connections, the clients of published ports too, or also
        /// connections between hosts, if the network was created with that mode
        #[arg(ignore_case = true)]
        #[arg(value_parser = PossibleValuesParser::new(Mode::ALL.map(Mode::name)).try_map(|name| name.parse::<Mode>()))]
        mode: Mode,
    },
    /// Print metrics in Prometheus's text format
    ///
    /// To serve them at http://127.0.0.1:9490/metrics, run `systemctl --user enable --now bypassd-metrics.socket`.
    Metrics,
    /// Check the installation, try a real switch, and give the cure for each fault
    ///
    /// The trial makes a network and two containers, and removes them. It needs no image, and its traffic stays
    /// on this host. The exit status is 1 if there is a fault.
    Doctor,
    /// Make a bypass network the default of a plain `podman run`
    ///
    /// It writes a file of its own in the user's containers.conf.d, and touches no other. With no argument, it shows
    /// the default.
    Default {
        /// A bypass network that exists
        network: Option<String>,
        /// Remove that file
        #[arg(long, conflicts_with = "network")]
        undo: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum NodeAction {
    /// Free the lease of a node that is dead for good
    #[command(allow_missing_positional = true)]
    Remove {
        /// Needed only if several networks have the node
        network: Option<String>,
        /// Its name, or its ID
        node: String,
    },
    /// Replace this host's keys in a network's cluster
    Rekey {
        /// A multinode network
        network: String,
    },
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it is not a number of seconds from 0.1 to 86400")
}

/// Writes the man pages and the completions.
pub(crate) fn generate(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    clap_mangen::generate_to(Cli::command(), directory)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "bypassctl", directory)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use bypassd_core::policy::Reason;
    use bypassd_core::policy::STARTING;
    use bypassd_core::policy::Unsupervised;

    #[test]
    fn every_generated_file_is_installed() {
        let directory = tempfile::tempdir().unwrap();
        generate(directory.path()).unwrap();
        let mut made: Vec<_> = fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        let words = include_str!("../../../Makefile").split_whitespace();
        let mut listed: Vec<_> = words.filter_map(|word| word.strip_prefix("$(GENERATED)/")).collect();
        made.sort();
        listed.sort();
        assert_eq!(made, listed);
    }

    #[test]
    fn the_manual_lists_every_reason_and_no_other() {
        let (_, tables) = include_str!("../../../docs/bypassctl.md").split_once("\n## Reasons\n").unwrap();
        let rows = tables.lines().filter_map(|line| line.strip_prefix("| `")?.strip_suffix(" |")?.split_once("` | "));
        let connections = Reason::ALL.iter().map(|reason| (reason.name(), reason.text()));
        let containers = Unsupervised::ALL.iter().map(|reason| (reason.name(), reason.text()));
        assert_eq!(rows.collect::<Vec<_>>(), connections.chain(containers).chain([STARTING]).collect::<Vec<_>>());
    }
}
