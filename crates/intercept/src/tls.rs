//! The two handshakes of an inspected connection. The client's begins only once the server has been verified.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bypassd_core::record::Network;
use bypassd_stream::{End, Tcp};
use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::server::NoServerSessionStorage;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, ConfigBuilder, Error, ServerConfig, SignatureScheme, WantsVerifier};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::authority::Authority;
use crate::secrets::Secrets;
use crate::trust::Verifier;

pub(crate) const LEAVE_OUT: &str = "leave this server out of the network's inspect rules";

pub(crate) fn wants_certificate() -> String {
    format!("the server wants the client's certificate, which cannot be passed on; {LEAVE_OUT}")
}

pub(crate) fn distrusted() -> String {
    format!(
        "the client has hung up on the network's certificate; have it trust /etc/bypassd/ca.pem, or if it pins the \
         server's, {LEAVE_OUT}"
    )
}

/// Notes whether the server has asked for a certificate. It gets none, which is enough for some.
#[derive(Debug, Default)]
pub(crate) struct Asked(AtomicBool);

impl Asked {
    pub(crate) fn has_been(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl ResolvesClientCert for Asked {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.store(true, Relaxed);
        None
    }

    fn has_certs(&self) -> bool {
        true
    }
}

pub(crate) fn cause(error: &io::Error) -> Option<&Error> {
    error.get_ref()?.downcast_ref()
}

pub(crate) struct Opener {
    authority: Authority,
    verifier: Arc<Verifier>,
    client: ConfigBuilder<ClientConfig, WantsVerifier>,
    server: ConfigBuilder<ServerConfig, WantsVerifier>,
}

impl Opener {
    pub(crate) fn new(network: &Network) -> Result<Self, String> {
        let authority = Secrets::load(&network.id).and_then(|secrets| Authority::new(&secrets));
        // rustls would start with P-384, which is by far the slowest.
        let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far larger build")]
        let provider = Arc::new(CryptoProvider { kx_groups, ..ring::default_provider() });
        let unusable = |error: Error| error.to_string();
        Ok(Self {
            authority: authority.map_err(|error| format!("the network's authority: {error}"))?,
            verifier: Verifier::new(network.options.inspect_trust.as_deref(), &provider)?.into(),
            client: ClientConfig::builder_with_provider(Arc::clone(&provider))
                .with_safe_default_protocol_versions()
                .map_err(unusable)?,
            server: ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()
                .map_err(unusable)?,
        })
    }

    /// An error gives the cause and the cure.
    pub(crate) async fn open(
        &self,
        [client, server]: [Tcp; 2],
        (name, protocols): (ServerName<'static>, Vec<Vec<u8>>),
        asked: &Arc<Asked>,
    ) -> Result<[End; 2], String> {
        let [near, far] = [&client, &server].map(|tcp| Arc::clone(&tcp.socket));
        let builder = self.client.clone().dangerous().with_custom_certificate_verifier(self.verifier.clone());
        let mut config = builder.with_client_cert_resolver(asked.clone());
        (config.alpn_protocols, config.resumption) = (protocols, Resumption::disabled());
        let explain = |error: io::Error| match cause(&error) {
            Some(Error::InvalidCertificate(why)) => format!(
                "the server's certificate is not valid ({why}); if you trust its authority, give that in inspect_trust"
            ),
            _ if asked.has_been() => wants_certificate(),
            _ => format!("the handshake with the server has failed ({error}); if that lasts, {LEAVE_OUT}"),
        };
        let server = TlsConnector::from(Arc::new(config)).connect(name, server).await.map_err(explain)?;

        let session = server.get_ref().1;
        let own = session.peer_certificates().and_then(|chain| self.authority.imitate(chain.first()?));
        let own = own.ok_or_else(|| format!("the server's certificate cannot be copied; {LEAVE_OUT}"))?;
        let mut config =
            self.server.clone().with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        config.alpn_protocols.extend(session.alpn_protocol().map(Vec::from));
        (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        let explain = |error: io::Error| match cause(&error) {
            Some(Error::PeerIncompatible(why)) => format!("the client's TLS is too old ({why:?}); {LEAVE_OUT}"),
            _ => distrusted(),
        };
        let client = TlsAcceptor::from(Arc::new(config)).accept(client).await.map_err(explain)?;
        // No ticket follows the client's last message. Under Nagle's algorithm its request would wait 40 ms for the ACK.
        let _ = bypassd_sys::tcp::set(&*near, nix::libc::IPPROTO_TCP, nix::libc::TCP_QUICKACK, &1_i32.to_ne_bytes());
        Ok([End(Box::new(client), near), End(Box::new(server), far)])
    }
}
