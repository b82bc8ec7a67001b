//! A SQL connection: tokio-postgres over the dialer's transport.

use std::future::{Ready, poll_fn, ready};
use std::ops::Deref;
use std::sync::Arc;

use secrecy::ExposeSecret;
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::AbortHandle;
use tokio_postgres::config::{self, SslMode, SslNegotiation};
use tokio_postgres::tls::{self, TlsConnect, TlsStream};
use tokio_postgres::{AsyncMessage, Client, Connection, SimpleQueryMessage};

use super::{ChannelBinding, Error, LoggedIn, Purpose, Result, Settings, Transport, dial};

const MOST_WARNINGS: usize = 8;
const PURPOSE: Purpose<'_> = Purpose { search_path: "pg_catalog", client_encoding: "UTF8", limits_window: false };

pub struct Session {
    client: Client,
    /// Reaches the very server that this session is on.
    pub settings: Settings,
    pub server_encoding: String,
    notifications: Arc<Notify>,
    warnings: broadcast::Sender<String>,
    ended: watch::Receiver<Option<String>>,
    driver: AbortHandle,
}

impl Session {
    /// Connects to the first host that is a primary.
    pub async fn connect(settings: &Settings) -> Result<Self> {
        dial(settings, PURPOSE, |transport| Self::log_in(settings, transport)).await
    }

    async fn log_in(settings: &Settings, transport: Transport) -> Result<Self> {
        let mut config = tokio_postgres::Config::new();
        config
            .user(&settings.user)
            .dbname(&settings.database)
            .application_name(&settings.application_name)
            .options(PURPOSE.options(settings))
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(SslNegotiation::Direct)
            .channel_binding(match settings.channel_binding {
                ChannelBinding::Disable => config::ChannelBinding::Disable,
                ChannelBinding::Prefer => config::ChannelBinding::Prefer,
                ChannelBinding::Require => config::ChannelBinding::Require,
            });
        let has_password = transport.password.is_some();
        if let Some(password) = &transport.password {
            config.password(password.expose_secret());
        }
        let settings = transport.server.pinned(settings);
        let (client, connection) =
            config.connect_raw(transport, AlreadyNegotiated).await.map_err(|error| match Error::from(error) {
                Error::Lost(cause) if !has_password && cause.ends_with("password missing") => Error::Unreachable(
                    "the server asks for a password, and neither the settings nor the password file has one".into(),
                ),
                other => other,
            })?;
        if connection.parameter("in_hot_standby") == Some("on") {
            return Err(Error::Unreachable("it is a read-only standby, and rowcast needs the primary".into()));
        }
        let server_encoding = connection.parameter("server_encoding").unwrap_or_default().into();
        let notifications = Arc::new(Notify::new());
        let (end, ended) = watch::channel(None);
        let warnings = broadcast::Sender::new(MOST_WARNINGS);
        let driver = tokio::spawn(drive(connection, notifications.clone(), warnings.clone(), end)).abort_handle();
        Ok(Self { client, settings, server_encoding, notifications, warnings, ended, driver })
    }

    /// The work's result, and the last warnings that the server gave meanwhile. They are logged too.
    pub async fn with_warnings<T>(&self, work: impl Future<Output = T>) -> (T, Vec<String>) {
        let mut given = self.warnings.subscribe();
        let result = work.await;
        (result, (0..given.len().min(MOST_WARNINGS + 1)).filter_map(|_| given.try_recv().ok()).collect())
    }

    /// Completes when a channel that this session listens on was notified since the last call.
    pub async fn notified(&self) {
        self.notifications.notified().await;
    }

    pub async fn lost(&self) -> Error {
        let cause = self.ended.clone().wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        Error::Lost(cause.unwrap_or_default())
    }
}

async fn drive(
    mut connection: Connection<Transport, Transport>,
    notifications: Arc<Notify>,
    warnings: broadcast::Sender<String>,
    end: watch::Sender<Option<String>>,
) {
    let cause = loop {
        match poll_fn(|cx| connection.poll_message(cx)).await {
            Some(Ok(AsyncMessage::Notification(_))) => notifications.notify_one(),
            Some(Ok(AsyncMessage::Notice(notice))) if notice.severity() == "WARNING" => {
                tracing::warn!("{}", notice.message());
                let _ = warnings.send(notice.message().into());
            }
            Some(Ok(_)) => {}
            Some(Err(error)) => break error.as_db_error().map_or(error.to_string(), |error| error.message().into()),
            None => break "the server closed it".into(),
        }
    };
    end.send_replace(Some(cause));
}

impl LoggedIn for Session {
    async fn row(&mut self, statement: &str) -> Result<Vec<String>> {
        let mut values = Vec::new();
        for message in self.client.simple_query(statement).await? {
            if let SimpleQueryMessage::Row(row) = message {
                for index in 0..row.len() {
                    values.push(row.try_get(index)?.unwrap_or_default().to_owned());
                }
            }
        }
        Ok(values)
    }
}

impl Deref for Session {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Session {
    // Left alone, the driver would hold the socket, and so the leader's lock, until every pending query ended.
    fn drop(&mut self) {
        self.driver.abort();
    }
}

/// Hands tokio-postgres a transport on which the dialer has already settled encryption.
struct AlreadyNegotiated;

impl TlsConnect<Transport> for AlreadyNegotiated {
    type Stream = Transport;
    type Error = std::io::Error;
    type Future = Ready<std::io::Result<Transport>>;

    fn connect(self, transport: Transport) -> Self::Future {
        ready(Ok(transport))
    }
}

impl TlsStream for Transport {
    fn channel_binding(&self) -> tls::ChannelBinding {
        self.end_point_hash.clone().map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}
