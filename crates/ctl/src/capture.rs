//! `bypassctl capture`.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bypassd_ipc::protocol::intercept::Frame;
use bypassd_ipc::protocol::{self, Answer, Request};
use bypassd_sys::tcp::await_event;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::SignalFd;
use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use socket2::{Domain, Socket, Type};

use crate::{client, status};

/// Set once we have asked the interceptors to finish.
static IS_ENDING: AtomicBool = AtomicBool::new(false);

fn end(socket: &Socket) {
    IS_ENDING.store(true, Relaxed);
    let _ = socket.shutdown(Shutdown::Write);
}

/// Ends the capture at a signal, or with the container. A second signal does not wait for a reader that has stalled.
fn watch(signals: SignalFd, socket: Socket, id: &str) {
    loop {
        if await_event(&signals, nix::libc::POLLIN, Duration::from_secs(1)) && signals.read_signal().is_ok() {
            if IS_ENDING.load(Relaxed) {
                std::process::exit(1);
            }
            end(&socket);
        } else if client::status().is_ok_and(|status| status.containers.iter().all(|found| found.id != id)) {
            end(&socket);
        }
    }
}

fn open(path: &Path) -> Result<File> {
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "a capture is not text; pipe it to a program, or give -w a file");
        return Ok(io::stdout().as_fd().try_clone_to_owned()?.into());
    }
    // It holds what TLS would have kept secret.
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot write {}", path.display()))
}

fn start(name: &str) -> Result<(Socket, String)> {
    let mut found = client::status()?;
    status::narrow(&mut found, name)?;
    let is_inspected = found.networks.iter().any(|network| network.options.contains_key("inspect"));
    ensure!(is_inspected, "no network of {name} inspects; run it on one that was created with -o inspect=RULES");
    let ((ours, theirs), container) = (Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?, found.containers.remove(0));
    match protocol::ask(&client::paths(), &Request::Capture { owner: container.owner }, &[theirs.as_fd()])? {
        Answer::Error(why) => bail!("the capture does not start: {why}"),
        _ => Ok((ours, container.id)),
    }
}

pub(crate) fn run(name: &str, path: &Path) -> Result<()> {
    let ((mut socket, id), mut writer) = (start(name)?, PcapNgWriter::new(BufWriter::new(open(path)?))?);
    writer.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::RAW, Frame::MAX_SIZE as u32))?;
    writer.get_mut().flush()?;
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let (signals, copy) = (SignalFd::new(&signals)?, socket.try_clone()?);
    std::thread::spawn(move || watch(signals, copy, &id));
    eprintln!("Capturing the inspected connections of {name}, until Ctrl-C.");

    let (mut buffer, mut packets, mut missed, mut written) = (vec![0; Frame::MAX_SIZE], 0u64, 0, Ok(()));
    while let Some(frame) = socket.read(&mut buffer).map(|size| Frame::decode(&buffer[..size]))? {
        missed += frame.missed;
        if written.is_ok() && !frame.packet.is_empty() {
            let (timestamp, original_len) = (Duration::from_micros(frame.time_usec), frame.packet.len() as u32);
            let block = EnhancedPacketBlock {
                interface_id: 0,
                timestamp,
                original_len,
                data: frame.packet.into(),
                options: vec![],
            };
            let mut write =
                |block| Ok::<_, anyhow::Error>(writer.write_pcapng_block(block).map(|_| writer.get_mut().flush())??);
            written = write(block).map(|()| packets += 1).inspect_err(|_| end(&socket));
        }
    }
    eprintln!("{packets} packets written. {missed} bytes missed, since the reader was too slow.");
    ensure!(IS_ENDING.load(Relaxed), "the network's interceptor has ended; start the capture again");
    written
}
