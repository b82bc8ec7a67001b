//! TLS by libpq's rules, which accept more than the web's: no verification unless asked for.

use std::path::Path;
use std::sync::Arc;

use ring::digest;
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc5912;

use super::settings::SslMode;
use super::{Error, Result, Settings};
use crate::blocking;
use crate::tls::{self, Naming};

pub async fn client_config(settings: &Settings) -> Result<Arc<ClientConfig>> {
    let trusted = match &settings.root_certificate {
        Some(path) if path == Path::new("system") => {
            Some(blocking::system_certificates().await.map_err(|error| Error::Configuration(error.to_string()))?)
        }
        Some(path) => Some(tls::read_certificates(path).await.map_err(Error::Configuration)?),
        None if settings.ssl_mode >= SslMode::VerifyCa => {
            let remedy = "this sslmode needs a root certificate; set sslrootcert to its file, or to system";
            return Err(Error::Configuration(remedy.into()));
        }
        None => None,
    };
    let naming = if settings.ssl_mode == SslMode::VerifyFull { Naming::AnyName } else { Naming::Nowhere };
    let builder = tls::client(trusted, naming, &settings.tls_versions)
        .map_err(|error| Error::Configuration(error.to_string()))?;
    let identity = settings.client_identity.as_ref().map(|(certificate, key)| (&**certificate, &**key));
    let mut config = tls::identified(builder, identity).await.map_err(Error::Configuration)?;
    config.enable_sni = settings.sends_host_name;
    Ok(Arc::new(config))
}

/// SCRAM's `tls-server-end-point` data (RFC 5929): the certificate, hashed as its signature is.
pub fn end_point_hash(certificate: &CertificateDer<'_>) -> Option<Vec<u8>> {
    let algorithm = match Certificate::from_der(certificate).ok()?.signature_algorithm().oid {
        rfc5912::SHA_1_WITH_RSA_ENCRYPTION | rfc5912::SHA_256_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_256 => {
            &digest::SHA256
        }
        rfc5912::SHA_384_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_384 => &digest::SHA384,
        rfc5912::SHA_512_WITH_RSA_ENCRYPTION | rfc5912::ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}
