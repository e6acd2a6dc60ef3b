//! TLS to Consul.

use std::sync::Arc;

use bypassd_ipc::consul::{Access, Source};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme, client,
};

/// For the two cases in which Consul's own tools differ from rustls's check.
#[derive(Debug)]
struct Verifier {
    /// From `CONSUL_CACERT` and `CONSUL_CAPATH`. `None` under `CONSUL_HTTP_SSL_VERIFY=false`.
    trusted: Option<Vec<CertificateDer<'static>>>,
    algorithms: WebPkiSupportedAlgorithms,
}

fn roots(certificates: impl IntoIterator<Item = CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}

/// rustls has no call for this alone, but looks at a certificate's dates before anything else about its chain.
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
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(certificate)?;
        let signed_by =
            |roots| client::verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, self.algorithms.all);
        if trusted.contains(certificate) {
            // A self-signed server is its own authority, which a chain cannot express.
            check_dates(certificate, now)?;
        } else {
            // rustls ignores the dates of an authority, and Consul's tools do not.
            let in_date = trusted.iter().filter(|authority| check_dates(authority, now).is_ok());
            if let Err(error) = signed_by(roots(in_date.cloned())) {
                let signer = trusted.iter().find(|&authority| signed_by(roots([authority.clone()])).is_ok());
                return Err(signer.and_then(|signer| check_dates(signer, now).err()).unwrap_or(error));
            }
        }
        client::verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn certificates(source: &Source) -> Result<Vec<CertificateDer<'static>>, String> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(source.text().as_bytes()).map_while(Result::ok).collect();
    if found.is_empty() { Err(format!("{source} holds no certificate in PEM format")) } else { Ok(found) }
}

pub fn connector(access: &Access, host: &str) -> Result<(TlsConnector, ServerName<'static>), String> {
    let given = access.authorities.iter().map(certificates).collect::<Result<Vec<_>, _>>()?.concat();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far larger build")]
    let provider = crypto::ring::default_provider();
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| error.to_string())?;
    let builder = if access.verify && given.is_empty() {
        builder.with_root_certificates(roots(rustls_native_certs::load_native_certs().certs))
    } else {
        let verifier = Verifier { trusted: access.verify.then_some(given), algorithms };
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

/// What to do about an error, if it is one of TLS.
pub fn cure(error: &Error) -> &'static str {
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
