//! Holds a second copy of the daemon's stored descriptors. systemd starts it with the daemon.

use std::process::ExitCode;

fn main() -> ExitCode {
    if std::env::args_os().len() > 1 || std::env::var_os("NOTIFY_SOCKET").is_none() {
        eprintln!("systemd starts bypassd-keeper together with the daemon: run `systemctl --user restart bypassd`");
        return ExitCode::from(2);
    }
    tracing_subscriber::fmt().with_writer(std::io::stderr).without_time().with_target(false).init();
    let kept = bypassd::app::keeper::run().inspect_err(|error| tracing::error!("{error:#}"));
    kept.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
