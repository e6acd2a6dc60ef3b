//! Stands in for Podman's `rootlessport`.

use std::process::ExitCode;

fn main() -> ExitCode {
    match bypassd_plugin::port_helper::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Podman shows the user what stands on stdout.
            println!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
