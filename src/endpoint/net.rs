//! Reaching a server: the parts of a URL that the SQL API has checked, its hosts in turn, and verified TLS.

use std::net::Shutdown;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::secrets::decoded;
use super::{Fault, Secrets};
use crate::blocking;
pub use crate::model::Host;
use crate::model::{Destination, ServerAddress};
use crate::tls::{self, Naming};

pub const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// `scheme://user@one,other:5673/path?query`
#[derive(Clone, Debug)]
pub struct Server {
    pub user: Option<String>,
    /// The next one to try is first.
    pub hosts: Vec<Host>,
    /// All that follows the hosts, as it was written.
    pub rest: String,
    /// Without its first slash, and unescaped.
    pub path: Option<String>,
    pub tls: bool,
    pub ca_file: Option<String>,
    /// The files of the client's certificate and of its key.
    pub identity: Option<(String, String)>,
}

pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin + std::fmt::Debug {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + std::fmt::Debug> Transport for T {}

impl Server {
    pub fn of(destination: &Destination) -> Result<Self, Fault> {
        let address = destination.server.as_ref().filter(|address| !address.hosts.is_empty());
        let ServerAddress { hosts, path, query, tls } = address.ok_or_else(|| Fault("the URL has no host".into()))?;
        let file = |option: &str| destination.options[option].as_str().map(String::from);
        Ok(Self {
            user: destination.user.as_deref().map(decoded),
            hosts: hosts.clone(),
            rest: format!("{path}{query}"),
            path: path.strip_prefix('/').map(decoded),
            tls: *tls,
            ca_file: file("ca_file"),
            identity: file("cert_file").zip(file("key_file").or(file("cert_file"))),
        })
    }

    pub fn is_known_by_certificate(&self, secrets: &Secrets) -> bool {
        self.identity.is_some() && secrets.password().is_none()
    }

    /// Tries each host once. The next call starts after the one that worked, since that one has then failed.
    pub async fn any_host<T, F>(&mut self, attempt: impl Fn(Self, Host) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let mut failures = Vec::new();
        for host in self.hosts.clone() {
            self.hosts.rotate_left(1);
            match tokio::time::timeout(CONNECT_LIMIT, attempt(self.clone(), host.clone())).await {
                Ok(Ok(connected)) => return Ok(connected),
                Ok(Err(fault)) => failures.push(format!("{host}: {fault}")),
                Err(_) => failures.push(format!("{host}: no answer in {} s", CONNECT_LIMIT.as_secs())),
            }
        }
        failures.sort();
        Err(Fault(format!("cannot connect to {}", failures.join("; "))))
    }

    pub async fn dial(&self, host: &Host) -> Result<(Box<dyn Transport>, Cut), Fault> {
        let (name, cut) = (host.name.trim_matches(['[', ']']), Cut::default());
        let socket = TcpStream::connect((name, host.port)).await.map_err(Fault::of)?;
        socket.set_nodelay(true).and_then(|()| cut.handle().hold(&socket)).map_err(Fault::of)?;
        if !self.tls {
            return Ok((Box::new(socket), cut));
        }
        let name = ServerName::try_from(name.to_owned()).map_err(Fault::of)?;
        let connector = tokio_rustls::TlsConnector::from(Arc::new(self.tls_config().await?));
        Ok((Box::new(connector.connect(name, socket).await.map_err(Fault::of)?), cut))
    }

    /// Trusts the system's authorities, and the certificates of `ca_file`.
    pub async fn tls_config(&self) -> Result<ClientConfig, Fault> {
        let mut trusted = blocking::system_certificates().await.map_err(Fault::of)?;
        if let Some(path) = &self.ca_file {
            let certificates = tls::read_certificates(Path::new(path)).await;
            trusted.extend(certificates.map_err(|cause| Fault(format!("ca_file: {cause}")))?);
        }
        let builder =
            tls::client(Some(trusted), Naming::AlternativeName, rustls::DEFAULT_VERSIONS).map_err(Fault::of)?;
        let identity = self.identity.as_ref().map(|(certificate, key)| (Path::new(certificate), Path::new(key)));
        tls::identified(builder, identity).await.map_err(|cause| Fault(format!("cert_file or key_file: {cause}")))
    }
}

/// Resets a socket when dropped. Without it, a client library's connection to a frozen or blocked broker would
/// keep its task and its unsent messages, and deliver them after their successors.
#[derive(Default)]
pub struct Cut(SocketHandle);

#[derive(Clone, Default)]
pub struct SocketHandle(Arc<OnceLock<std::net::TcpStream>>);

impl Cut {
    pub fn handle(&self) -> SocketHandle {
        self.0.clone()
    }
}

impl SocketHandle {
    pub fn hold(&self, socket: &impl AsFd) -> std::io::Result<()> {
        let _ = self.0.set(socket.as_fd().try_clone_to_owned()?.into());
        Ok(())
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        if let Some(socket) = self.0.0.get() {
            let _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
            let _ = socket.shutdown(Shutdown::Both);
        }
    }
}
