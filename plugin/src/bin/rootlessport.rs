//! The port helper. Podman runs it in place of its own `rootlessport`, to serve a container's published ports.

use std::process::ExitCode;

fn main() -> ExitCode {
    match bypassd_plugin::port_helper::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Podman shows the user our stdout, not our stderr.
            println!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
