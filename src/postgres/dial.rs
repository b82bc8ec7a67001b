//! Walks the hosts, their addresses and the `sslmode`'s attempts until a login succeeds.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use rustls::pki_types::ServerName;
use secrecy::SecretString;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::require_auth::RequiredAuth;
use super::settings::{Host, SslMode, socket_path};
use super::setup::{self, LoggedIn, Origin, Purpose, pooled};
use super::{Error, Result, Settings, tls, within};

const NEARBY: Duration = Duration::from_millis(1);
const NEARBY_WINDOW: usize = 64 << 10;

const NOT_AUTHORIZED: &str = "28000";

/// One address of one host.
#[derive(Clone, Debug)]
pub struct Server {
    host: Host,
    /// `None` for a Unix socket.
    address: Option<SocketAddr>,
}

impl Server {
    pub fn is_tcp(&self) -> bool {
        self.address.is_some()
    }

    /// Settings that reach this server and no other.
    pub fn pinned(&self, settings: &Settings) -> Settings {
        let host = Host { address: self.address.map(|address| address.ip().to_string()), ..self.host.clone() };
        let mut pinned = settings.clone();
        pinned.hosts = vec![host];
        pinned
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host.name, self.host.port)
    }
}

trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// An open socket, past TLS negotiation and before the startup message.
pub struct Transport {
    socket: Box<dyn Socket>,
    pub server: Server,
    pub password: Option<SecretString>,
    /// For SCRAM channel binding.
    pub end_point_hash: Option<Vec<u8>>,
    /// Until the server's first message has passed it.
    required_auth: Option<RequiredAuth>,
}

pub async fn dial<T, F>(settings: &Settings, purpose: Purpose<'_>, log_in: impl Fn(Transport) -> F) -> Result<T>
where
    T: LoggedIn,
    F: Future<Output = Result<T>>,
{
    let mut failures = Vec::new();
    let mut refusal = None;
    for host in &settings.hosts {
        let servers = within(settings.connect_timeout, resolve(host)).await.unwrap_or_else(|error| {
            failures.push(format!("{}: {}", host.name, cause(&error)));
            Vec::new()
        });
        for server in servers {
            match within(settings.connect_timeout, own_session(settings, purpose, &server, &log_in)).await {
                Ok(connection) => return Ok(connection),
                Err(error @ Error::Configuration(_)) => return Err(error),
                Err(Error::Server(error)) if error.message.starts_with("unsupported startup parameter") => {
                    return Err(pooled(server));
                }
                Err(error @ Error::Server(_)) => refusal = Some(error),
                Err(error) => failures.push(format!("{server}: {}", cause(&error))),
            }
        }
    }
    failures.dedup();
    let remedy = "Check that the server is running, and --database, ROWCAST_DATABASE or the PG* variables.";
    Err(refusal.unwrap_or_else(|| Error::Unreachable(format!("{}\n  {remedy}", failures.join("; ")))))
}

fn cause(error: &Error) -> String {
    match error {
        Error::Lost(cause) | Error::Unreachable(cause) => cause.clone(),
        other => other.to_string(),
    }
}

async fn resolve(host: &Host) -> Result<Vec<Server>> {
    let name = host.address.as_ref().unwrap_or(&host.name);
    if name.starts_with('/') {
        return Ok(vec![Server { host: host.clone(), address: None }]);
    }
    let addresses = tokio::net::lookup_host((name.as_str(), host.port)).await?;
    Ok(addresses.map(|address| Server { host: host.clone(), address: Some(address) }).collect())
}

async fn own_session<T, F>(
    settings: &Settings,
    purpose: Purpose<'_>,
    server: &Server,
    log_in: &impl Fn(Transport) -> F,
) -> Result<T>
where
    T: LoggedIn,
    F: Future<Output = Result<T>>,
{
    let mut first_pid = None;
    loop {
        let dialled_at = Instant::now();
        let mut connection = try_server(settings, purpose, server, log_in).await?;
        match setup::origin(&mut connection, dialled_at).await? {
            Origin::Pooled => return Err(pooled(server)),
            // A pooler will hand out the backend that this connection leaves behind.
            Origin::Doubtful { pid } if first_pid.is_none() => first_pid = Some(pid),
            Origin::Doubtful { pid } if first_pid.as_ref() == Some(&pid) => return Err(pooled(server)),
            Origin::Doubtful { .. } | Origin::Direct => {
                let holds = setup::apply(&mut connection, settings, purpose).await?;
                return if holds { Ok(connection) } else { Err(pooled(server)) };
            }
        }
    }
}

async fn try_server<T, F>(
    settings: &Settings,
    purpose: Purpose<'_>,
    server: &Server,
    log_in: &impl Fn(Transport) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let attempt = async |encrypt| log_in(open(settings, purpose, server, encrypt).await?).await;
    let mode = if server.address.is_some() { settings.ssl_mode } else { SslMode::Disable };
    let encrypt_first = mode >= SslMode::Prefer;
    let first = match attempt(encrypt_first).await {
        Err(error) if matches!(mode, SslMode::Allow | SslMode::Prefer) => error,
        outcome => return outcome,
    };
    // pg_hba.conf's refusal may depend on encryption; any other answer would only be repeated.
    match first {
        Error::Server(ref error) if error.code != NOT_AUTHORIZED => Err(first),
        Error::Server(_) => attempt(!encrypt_first).await.map_err(|second| match second.code() {
            Some(code) if code != NOT_AUTHORIZED => second,
            _ => first,
        }),
        Error::Configuration(_) => Err(first),
        _ => attempt(!encrypt_first).await,
    }
}

async fn open(settings: &Settings, purpose: Purpose<'_>, server: &Server, encrypt: bool) -> Result<Transport> {
    let (socket, end_point_hash) = open_socket(settings, purpose, server, encrypt).await?;
    let password = settings.password_for(&server.host).await;
    Ok(Transport {
        socket,
        server: server.clone(),
        password,
        end_point_hash,
        required_auth: settings.required_auth.clone(),
    })
}

/// Returns the socket, and the hash of the server's certificate if it is encrypted.
async fn open_socket(
    settings: &Settings,
    purpose: Purpose<'_>,
    server: &Server,
    encrypt: bool,
) -> Result<(Box<dyn Socket>, Option<Vec<u8>>)> {
    let Some(address) = server.address else {
        return Ok((Box::new(UnixStream::connect(socket_path(&server.host.name, server.host.port)).await?), None));
    };
    let config = if encrypt { Some(tls::client_config(settings).await?) } else { None };
    let dialled = Instant::now();
    let mut socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    if purpose.limits_window && (address.ip().is_loopback() || dialled.elapsed() < NEARBY) {
        socket2::SockRef::from(&socket).set_recv_buffer_size(NEARBY_WINDOW)?;
    }
    let Some(config) = config else { return Ok((Box::new(socket), None)) };

    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => {}
        b'N' if settings.ssl_mode == SslMode::Prefer => return Ok((Box::new(socket), None)),
        _ => return Err(Error::Unreachable("the server does not offer TLS, which sslmode asks for".into())),
    }
    let name = ServerName::try_from(server.host.name.clone()).unwrap_or_else(|_| address.ip().into());
    let socket = tokio_rustls::TlsConnector::from(config).connect(name, socket).await?;
    let hash = socket.get_ref().1.peer_certificates().and_then(<[_]>::first).and_then(tls::end_point_hash);
    Ok((Box::new(socket), hash))
}

impl AsyncRead for Transport {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, into))?;
        if let Some(required) = &mut self.required_auth
            && required.passes(&into.filled()[before..]).inspect_err(|_| into.set_filled(before))?
        {
            self.required_auth = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
