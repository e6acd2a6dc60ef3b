//! Leaving a connection's records to the kernel, where its module `tls` is loaded.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bypassd_sys::tcp;
use tokio::net::TcpStream;
use tokio_rustls::rustls::{Connection, ConnectionTrafficSecrets};

/// The kernel has the module, but not the cipher.
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// Gives whether the socket can take keys. Until it has them, it works as before.
pub(crate) fn attach(socket: &TcpStream) -> bool {
    !HAS_FAILED.load(Relaxed) && tcp::set(socket, libc::IPPROTO_TCP, libc::TCP_ULP, b"tls").is_ok()
}

/// No byte may wait in `session`. The keys are this connection's alone, so a program that reads them back learns nothing.
pub(crate) fn take_over(socket: &TcpStream, session: Connection) -> io::Result<()> {
    #[allow(deprecated, reason = "its successor is for changes of keys, which these connections never have")]
    let secrets = session.dangerous_extract_secrets().map_err(io::Error::other)?;
    for (direction, (sequence, secret)) in [(libc::TLS_TX, secrets.tx), (libc::TLS_RX, secrets.rx)] {
        let ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv } = secret else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        // `struct tls12_crypto_info_chacha20_poly1305`
        let head = [libc::TLS_1_3_VERSION, libc::TLS_CIPHER_CHACHA20_POLY1305].map(u16::to_ne_bytes);
        let info = [head.as_flattened(), iv.as_ref(), key.as_ref(), &sequence.to_be_bytes()].concat();
        let set = tcp::set(socket, libc::SOL_TLS, direction, &info);
        set.inspect_err(|error| _ = HAS_FAILED.fetch_or(error.kind() == io::ErrorKind::NotFound, Relaxed))?;
    }
    Ok(())
}
