//! Verifying a real server, against the host's authorities and those of `inspect_trust`.

use std::path::Path;
use std::sync::Arc;

use bypassd_ipc::rule_files::{read_bytes, read_text};
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{WebPkiServerVerifier, verify_server_name};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::parse_x509_certificate;

/// The certificates of a PEM file, or the one of a DER file.
pub fn read(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let text: String = read_text(path)?.lines().flat_map(|line| [line.trim(), "\n"]).collect();
    let mut found = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    if found.is_empty() {
        found.push(read_bytes(path).unwrap_or_default().into());
    }
    match found.iter().all(|certificate| parse_x509_certificate(certificate).is_ok()) {
        true => Ok(found),
        false => Err(format!("{} holds no certificate, or a damaged one; give a PEM or DER file", path.display())),
    }
}

#[derive(Debug)]
pub(crate) struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    /// Those of `inspect_trust`. A server may have one of them itself, as a self-signed one does.
    own: Vec<CertificateDer<'static>>,
}

impl Verifier {
    pub(crate) fn new(file: Option<&str>, provider: &Arc<CryptoProvider>) -> Result<Self, String> {
        let own = file.map(|file| read(file.as_ref())).transpose().map_err(|why| format!("inspect_trust: {why}"))?;
        let (own, mut roots) = (own.unwrap_or_default(), RootCertStore::empty());
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs.into_iter().chain(own.clone()));
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(provider)).build();
        Ok(Self { usual: usual.map_err(|_| "the host has no authorities; install ca-certificates")?, own })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.own.contains(certificate) {
            return self.usual.verify_server_cert(certificate, intermediates, name, ocsp, now);
        }
        verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
        let is_current = parse_x509_certificate(certificate).is_ok_and(|(_, parsed)| parsed.validity().is_valid());
        is_current.then(ServerCertVerified::assertion).ok_or(CertificateError::Expired.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
