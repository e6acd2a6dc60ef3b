//! A network's own certificate authority, and the certificates that it makes in the likeness of real servers'.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use bypassd_sys::lock;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer};
use rcgen::{KeyPair, KeyUsagePurpose, SanType, SerialNumber};
use ring::digest::{SHA256, digest};
use time::{Duration, OffsetDateTime};
use tokio_rustls::rustls::crypto::ring::sign::any_supported_type;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::sign::{CertifiedKey, SigningKey};
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use crate::secrets::Secrets;

const MAX_CACHED: usize = 1024;

/// rcgen's default is P-384, which makes a handshake several times as slow.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params
}

/// Gives the certificate and the key, as PEM.
pub(crate) fn generate(network_id: &str) -> io::Result<(String, String)> {
    let (mut params, now) = (named(&format!("bypassd inspection {network_id:.12}")), OffsetDateTime::now_utc());
    (params.not_before, params.not_after) = (now - Duration::days(2), now + Duration::days(20 * 365));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let made = new_key().and_then(|key| Ok((params.self_signed(&key)?.pem(), key.serialize_pem())));
    made.map_err(io::Error::other)
}

fn copy_name(name: &GeneralName<'_>) -> Option<SanType> {
    match *name {
        GeneralName::DNSName(name) => name.try_into().ok().map(SanType::DnsName),
        GeneralName::IPAddress(bytes) => {
            let ipv4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            ipv4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(SanType::IpAddress)
        }
        _ => None,
    }
}

/// The common name, the other names and the validity of a server's certificate.
fn likeness(real: &[u8]) -> Option<CertificateParams> {
    let (_, real) = parse_x509_certificate(real).ok()?;
    let common_name = real.subject().iter_common_name().find_map(|name| name.as_str().ok());
    let mut params = named(common_name.unwrap_or("inspected server"));
    params.subject_alt_names =
        real.subject_alternative_name().ok()??.value.general_names.iter().flat_map(copy_name).collect();
    params.not_before = real.validity().not_before.to_datetime();
    params.not_after = real.validity().not_after.to_datetime();
    (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Some(params)
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The one key of all certificates that this process makes.
    key: (KeyPair, Arc<dyn SigningKey>),
    /// By the real certificate.
    made: Mutex<HashMap<Vec<u8>, Arc<CertifiedKey>>>,
}

impl Authority {
    pub(crate) fn new(secrets: &Secrets) -> io::Result<Self> {
        let issuer =
            KeyPair::from_pem(&secrets.key).and_then(|key| Issuer::from_ca_cert_pem(&secrets.certificate, key));
        let key = new_key().map_err(io::Error::other)?;
        let signer =
            any_supported_type(&PrivateKeyDer::Pkcs8(key.serialized_der().into())).map_err(io::Error::other)?;
        Ok(Self { issuer: issuer.map_err(io::Error::other)?, key: (key, signer), made: Mutex::default() })
    }

    /// `real` must have been verified.
    pub(crate) fn imitate(&self, real: &CertificateDer<'_>) -> Option<Arc<CertifiedKey>> {
        if let Some(known) = lock(&self.made).get(&**real) {
            return Some(Arc::clone(known));
        }
        let mut params = likeness(real)?;
        // Browsers refuse a second certificate with the same serial number.
        let serial = digest(&SHA256, &[real, self.key.0.public_key_raw()].concat());
        params.serial_number = Some(SerialNumber::from_slice(&serial.as_ref()[..16]));
        let certificate = params.signed_by(&self.key.0, &self.issuer).ok()?;
        let (new, mut made) = (CertifiedKey::new(vec![certificate.into()], Arc::clone(&self.key.1)), lock(&self.made));
        if made.len() == MAX_CACHED {
            made.clear();
        }
        Some(Arc::clone(made.entry(real.to_vec()).or_insert(Arc::new(new))))
    }
}
