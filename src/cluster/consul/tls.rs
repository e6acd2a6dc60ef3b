//! TLS to Consul, which accepts the same certificates as Consul's own tools.

use std::sync::Arc;

use bypassd_ipc::consul::{Access, CredentialFile};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::client::{self, WebPkiServerVerifier};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// Wraps rustls's verifier where Consul's tools differ from it: they can skip the check, they accept a self-signed
/// server that is listed as an authority, and they refuse an authority that has expired.
#[derive(Debug)]
struct Verifier {
    /// From `CONSUL_CACERT` and `CONSUL_CAPATH`. `None` under `CONSUL_HTTP_SSL_VERIFY=false`.
    trusted: Option<Vec<CertificateDer<'static>>>,
    provider: Arc<CryptoProvider>,
}

fn roots(certificates: impl IntoIterator<Item = CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}

/// rustls has no function for only the dates. It checks them before the chain, so verify against no authority and
/// ignore every other error.
fn check_dates(certificate: &CertificateDer<'_>, now: UnixTime) -> Result<(), Error> {
    let checked = ParsedCertificate::try_from(certificate)
        .and_then(|parsed| client::verify_server_cert_signed_by_trust_anchor(&parsed, &roots([]), &[], now, &[]));
    checked.or_else(|error| if is_about_dates(&error) { Err(error) } else { Ok(()) })
}

fn is_about_dates(error: &Error) -> bool {
    use CertificateError::{Expired, ExpiredContext, NotValidYet, NotValidYetContext};
    matches!(
        error,
        Error::InvalidCertificate(Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. })
    )
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        if trusted.contains(certificate) {
            check_dates(certificate, now)?;
            client::verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
            return Ok(ServerCertVerified::assertion());
        }
        let verify = |authorities: &[CertificateDer<'static>]| {
            let roots = roots(authorities.iter().cloned()).into();
            let webpki = WebPkiServerVerifier::builder_with_provider(roots, Arc::clone(&self.provider)).build();
            webpki.map_err(|_| CertificateError::UnknownIssuer)?.verify_server_cert(certificate, chain, name, ocsp, now)
        };
        let verified = verify(trusted)?;
        // rustls ignores an authority's dates, so require that one of those that vouch for the server is in date.
        let signers = trusted.chunks(1).filter(|authority| verify(authority).is_ok());
        let dates = signers.map(|signer| check_dates(&signer[0], now));
        dates.fold(Err(CertificateError::UnknownIssuer.into()), Result::or).map(|()| verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

fn certificates(file: &CredentialFile) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(file.text().as_bytes()).map_while(Result::ok).collect();
    if found.is_empty() { Err(format!("{file} holds no certificate in PEM format")) } else { Ok(found) }
}

pub(crate) fn connector(access: &Access, host: &str) -> Result<(TlsConnector, ServerName<'static>), String> {
    let given = access.authorities.iter().map(certificates).collect::<Result<Vec<_>, _>>()?.concat();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far larger build")]
    let provider = Arc::new(crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(Arc::clone(&provider)).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let builder = if access.verify && given.is_empty() {
        builder.with_root_certificates(roots(rustls_native_certs::load_native_certs().certs))
    } else {
        let verifier = Verifier { trusted: access.verify.then_some(given), provider };
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier))
    };
    let config = match &access.identity {
        None => builder.with_no_client_auth(),
        Some([certificate, key]) => {
            let secret = PrivateKeyDer::from_pem_slice(key.text().as_bytes())
                .map_err(|_| format!("{key} holds no unencrypted private key in PEM format"))?;
            builder
                .with_client_auth_cert(certificates(certificate)?, secret)
                .map_err(|error| format!("{certificate} and {key} do not work together: {error}"))?
        }
    };
    let name = access.server_name.as_deref().unwrap_or(host).trim_matches(['[', ']']);
    let name = ServerName::try_from(name.to_owned()).map_err(|_| {
        format!("{name:?} is not a name for TLS; set CONSUL_TLS_SERVER_NAME to that in the certificate")
    })?;
    Ok((Arc::new(config).into(), name))
}

/// What the user can do about a TLS error.
pub(crate) fn hint(error: &Error) -> &'static str {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    match error {
        Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "set CONSUL_TLS_SERVER_NAME to a name in its certificate"
        }
        _ if is_about_dates(error) => "renew its certificate or the one in CONSUL_CACERT, or set this host's clock",
        Error::InvalidCertificate(_) => "set CONSUL_CACERT to the authority that has signed its certificate",
        Error::AlertReceived(_) => "set CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY to a certificate that it accepts",
        _ => "if that port has no TLS, use http:// and unset CONSUL_HTTP_SSL",
    }
}
