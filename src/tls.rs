//! Verifying a server's certificate and showing one's own, for PostgreSQL and for endpoints.
//!
//! The web's rules refuse the self-signed certificate that `openssl req -x509` writes: it is marked as an authority,
//! and has only a common name. So one that is itself trusted needs only to be current and to name the host.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
};
use x509_cert::Certificate;
use x509_cert::der::oid::db::{rfc4519, rfc5280};
use x509_cert::der::{Decode, Encode};

use crate::blocking;

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but keeps the binary small and its build short")]
pub fn crypto_provider() -> Arc<crypto::CryptoProvider> {
    Arc::new(crypto::ring::default_provider())
}

/// Where a certificate must name the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    Nowhere,
    /// libpq's rule: a common name does where there are no alternative names.
    AnyName,
    AlternativeName,
}

/// With nothing `trusted`, any certificate is accepted.
pub fn client(
    trusted: Option<Vec<CertificateDer<'static>>>,
    naming: Naming,
    versions: &[&'static SupportedProtocolVersion],
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, rustls::Error> {
    let provider = crypto_provider();
    let verifier = Verifier { trusted, naming, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(versions)?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

/// `identity` has the files of a certificate and of its key.
pub async fn identified(
    builder: ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<(&Path, &Path)>,
) -> Result<ClientConfig, String> {
    let Some((certificate, key)) = identity else { return Ok(builder.with_no_client_auth()) };
    let private_key = PrivateKeyDer::from_pem_slice(&read_pem(key).await?).map_err(|error| unusable(key, error))?;
    builder
        .with_client_auth_cert(read_certificates(certificate).await?, private_key)
        .map_err(|error| unusable(certificate, error))
}

pub async fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(&read_pem(path).await?).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => Err(unusable(path, "it holds no certificate")),
        other => other.map_err(|error| unusable(path, error)),
    }
}

async fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = blocking::read(path).await.map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn unusable(path: &Path, cause: impl Display) -> String {
    format!("cannot use {} as an unencrypted PEM file: {cause}", path.display())
}

#[derive(Debug)]
struct Verifier {
    trusted: Option<Vec<CertificateDer<'static>>>,
    naming: Naming,
    algorithms: WebPkiSupportedAlgorithms,
}

fn decode(certificate: &CertificateDer<'_>) -> Result<Certificate, rustls::Error> {
    Certificate::from_der(certificate).or(Err(CertificateError::BadEncoding.into()))
}

fn check_validity(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate().validity();
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet)
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

fn has_only_common_name(certificate: &Certificate, host: &str) -> bool {
    let fields = certificate.tbs_certificate();
    let mut subject = fields.subject().iter();
    !fields.extensions().into_iter().flatten().any(|extension| extension.extn_id == rfc5280::ID_CE_SUBJECT_ALT_NAME)
        && subject.any(|part| part.oid == rfc4519::CN && part.value.value().eq_ignore_ascii_case(host.as_bytes()))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let is_itself_trusted = trusted.iter().any(|root| root == certificate);
        if is_itself_trusted {
            check_validity(&decode(certificate)?, now)?;
        } else {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(trusted.iter().map(|root| CertificateDer::from(&root[..])));
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &roots, intermediates, now, self.algorithms.all)?;
        }
        let is_named = self.naming == Naming::Nowhere
            || (is_itself_trusted || self.naming == Naming::AnyName)
                && has_only_common_name(&decode(certificate)?, &host.to_str());
        if !is_named {
            verify_server_name(&ParsedCertificate::try_from(certificate)?, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms);
        }
        // By raw key, because rustls cannot parse the version 1 certificates that `openssl x509 -req` writes.
        let key = decode(certificate)?.tbs_certificate().subject_public_key_info().to_der();
        let key = key.or(Err(CertificateError::BadEncoding))?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
