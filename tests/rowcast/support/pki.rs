//! Certificates, and TLS in front of a server that has none.

use std::process::Command;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::process::{Folder, free_port, run};
use super::queue::RUNTIME;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn create() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name.push(DnType::CommonName, super::queue::unique_name());
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate for a host or a role, and its key.
    pub fn issue(&self, name: &str) -> (String, String) {
        let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        let key = KeyPair::generate().unwrap();
        (parameters.signed_by(&key, &self.0).unwrap().pem(), key.serialize_pem())
    }
}

/// A certificate and its key as OpenSSL makes them: marked as an authority, and with only a common name.
pub fn self_signed(name: &str) -> (String, String) {
    let folder = Folder::create();
    let arguments = ["req", "-new", "-x509", "-nodes", "-keyout", "key", "-subj", &format!("/CN={name}")];
    let certificate = run(Command::new("openssl").current_dir(&folder.path).args(arguments));
    (certificate, std::fs::read_to_string(folder.path.join("key")).unwrap())
}

pub fn acceptor((certificate, key): &(String, String)) -> TlsAcceptor {
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let tls = rustls::ServerConfig::builder_with_provider(rowcast::postgres::crypto_provider());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    Arc::new(tls.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap()).unwrap()).into()
}

/// A port that speaks TLS, and passes what it gets on to `target`.
pub fn with_tls(target: u16, identity: &(String, String)) -> u16 {
    let (port, tls) = (free_port(), acceptor(identity));
    let listener = RUNTIME.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
    RUNTIME.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = tls.accept(socket);
            tokio::spawn(async move {
                let mut client = handshake.await?;
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(("127.0.0.1", target)).await?).await
            });
        }
    });
    port
}
