//! The daemon. systemd starts it, through `bypassd.socket`.

use std::process::ExitCode;

use anyhow::Context;
use bypassd::app;
use bypassd_forward::host_ports;
use bypassd_ipc::protocol::{HostPorts, intercept};

const USAGE: &str = "bypassd: host-speed TCP for rootless Podman containers

systemd starts this daemon when a container needs it. It takes no options but --help and --version.
Its log is in `journalctl --user -u bypassd`.";

fn report(served: std::io::Result<()>) -> ExitCode {
    let served = served.inspect_err(|error| eprintln!("the relay, which is the daemon's to start, failed: {error}"));
    served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    match std::env::args_os().nth(1).as_ref().map(|argument| argument.to_str()) {
        None => {}
        Some(Some("--version" | "-V")) => {
            println!("bypassd {}", env!("CARGO_PKG_VERSION"));
            return ExitCode::SUCCESS;
        }
        Some(Some("--help" | "-h")) => {
            println!("{USAGE}");
            return ExitCode::SUCCESS;
        }
        Some(Some(HostPorts::ARGUMENT)) => return report(host_ports::serve()),
        Some(Some(intercept::Start::ARGUMENT)) => return report(bypassd_intercept::serve()),
        Some(Some(bypassd_tunnel::protocol::ARGUMENT)) => return report(bypassd_tunnel::serve()),
        Some(_) => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    let forked = app::parent::start().context("cannot fork the daemon from its parent process");
    let ended = forked.and_then(|in_parent| in_parent.map_or_else(|| app::run().map(|()| ExitCode::SUCCESS), Ok));
    ended.inspect_err(|error| tracing::error!("{error:#}")).unwrap_or(ExitCode::FAILURE)
}
