//! TLS 1.3 between two nodes, each of which proves that it has the key of its record (RFC 7250).

use std::collections::HashMap;
use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use tokio_rustls::rustls::crypto::ring::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256};
use tokio_rustls::rustls::crypto::{CryptoProvider, ring, verify_tls13_signature_with_raw_key};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error};
use tokio_rustls::rustls::{ServerConfig, SignatureScheme};

use crate::keys::{PrivateKeys, Public};
use crate::protocol::Peer;

/// The DER around an Ed25519 key (RFC 8410): a private one's, and a public one's.
const PRIVATE_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

fn encode(key: Public) -> Vec<u8> {
    [PUBLIC_PREFIX, &key.0].concat()
}

/// The nodes that may be at the other end, by their keys.
#[derive(Debug)]
struct Nodes(HashMap<Vec<u8>, u64>, Arc<CryptoProvider>);

impl Nodes {
    fn find(&self, key: &CertificateDer<'_>) -> Result<u64, Error> {
        self.0.get(&**key).copied().ok_or(CertificateError::UnknownIssuer.into())
    }
}

macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature_with_raw_key(
                message,
                &(**key).into(),
                signature,
                &self.1.signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Nodes {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.find(key).map(|_| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for Nodes {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.find(key).map(|_| ClientCertVerified::assertion())
    }

    signatures!();
}

/// The kernel cannot follow a change of keys, which AES-GCM needs after so many records, and ChaCha20 never.
fn provider(for_kernel: bool) -> Arc<CryptoProvider> {
    let cipher_suites = [TLS13_AES_128_GCM_SHA256, TLS13_CHACHA20_POLY1305_SHA256][usize::from(for_kernel)..].into();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far larger build")]
    Arc::new(CryptoProvider { cipher_suites, kx_groups: vec![ring::kx_group::X25519], ..ring::default_provider() })
}

pub(crate) struct Identity {
    own: Arc<CertifiedKey>,
    nodes: Arc<Nodes>,
    pub(crate) peers: HashMap<u64, Peer>,
}

impl Identity {
    pub(crate) fn new(keys: &PrivateKeys, peers: &[Peer]) -> Result<Self, Error> {
        let signer =
            ring::sign::any_supported_type(&PrivateKeyDer::Pkcs8([PRIVATE_PREFIX, &keys.tls_seed].concat().into()))?;
        Ok(Self {
            own: CertifiedKey::new(vec![encode(keys.public.tls).into()], signer).into(),
            nodes: Nodes(peers.iter().map(|peer| (encode(peer.keys.tls), peer.id)).collect(), provider(false)).into(),
            peers: peers.iter().map(|peer| (peer.id, peer.clone())).collect(),
        })
    }

    /// The node that has finished a handshake with this key.
    pub(crate) fn node(&self, presented: Option<&[CertificateDer<'_>]>) -> Option<u64> {
        self.nodes.find(presented?.first()?).ok()
    }

    /// It takes any node for the server, so check [`Self::node`].
    pub(crate) fn client(&self, for_kernel: bool) -> Result<ClientConfig, Error> {
        let builder = ClientConfig::builder_with_provider(provider(for_kernel)).with_protocol_versions(&[&TLS13])?;
        let own = Arc::new(AlwaysResolvesClientRawPublicKeys::new(Arc::clone(&self.own)));
        let mut config =
            builder.dangerous().with_custom_certificate_verifier(self.nodes.clone()).with_client_cert_resolver(own);
        (config.resumption, config.enable_secret_extraction) = (Resumption::disabled(), for_kernel);
        Ok(config)
    }

    pub(crate) fn server(&self, for_kernel: bool) -> Result<ServerConfig, Error> {
        let builder = ServerConfig::builder_with_provider(provider(for_kernel)).with_protocol_versions(&[&TLS13])?;
        let own = Arc::new(AlwaysResolvesServerRawPublicKeys::new(Arc::clone(&self.own)));
        let mut config = builder.with_client_cert_verifier(self.nodes.clone()).with_cert_resolver(own);
        (config.send_tls13_tickets, config.enable_secret_extraction) = (0, for_kernel);
        Ok(config)
    }
}
