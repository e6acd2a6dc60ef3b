//! The netavark plugin. Podman runs `create`; netavark runs `setup` and `teardown`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, bail};
use bypassd_plugin::driver::{self, Host};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};

fn input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn run() -> Result<Option<Value>> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    Ok(match (arguments.first().and_then(|verb| verb.to_str()), arguments.get(1)) {
        (Some("info"), None) => Some(driver::info()),
        (Some("create"), None) => {
            let host = Host::inspect()?;
            let mut definition = driver::create(&input()?, &host)?;
            driver::prepare(&mut definition)?;
            driver::join(&mut definition, &host)?;
            driver::report_network_directory(&host.conf);
            Some(serde_json::to_value(definition)?)
        }
        (Some("setup"), Some(netns)) => Some(driver::setup(&input()?, Path::new(netns))?),
        (Some("teardown"), Some(netns)) => driver::teardown(&input()?, Path::new(netns)).map(|()| None)?,
        _ => bail!(
            "this is a netavark plugin (info, create, setup NETNS, teardown NETNS); \
             use it with `podman network create -d bypass NAME`"
        ),
    })
}

/// Podman reads only after we have ended, so an answer that may not fit into its pipe is left to another process.
fn print(answer: &Value) -> io::Result<()> {
    let line = format!("{answer}\n");
    if line.len() <= nix::libc::PIPE_BUF {
        return io::stdout().write_all(line.as_bytes());
    }
    let file = File::from(memfd_create("answer", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(line.as_bytes(), 0)?;
    Command::new("cat").stdin(file).stderr(Stdio::null()).spawn().map(drop)
}

fn main() -> ExitCode {
    let (answer, code) = match run() {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err(error) => (Some(json!({"error": format!("{error:#}")})), ExitCode::FAILURE),
    };
    answer.map_or(Ok(()), |answer| print(&answer)).map_or(ExitCode::FAILURE, |()| code)
}
