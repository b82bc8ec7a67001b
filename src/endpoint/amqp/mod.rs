//! RabbitMQ over AMQP 0-9-1: connecting, and declaring the exchange and the queue.

mod envelope;
mod publisher;

use std::sync::{Arc, OnceLock};

use futures_util::FutureExt;
use lapin::options::{ConfirmSelectOptions, ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::tcp::{AsyncTcpStream, RustlsConnector};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::uri::{AMQPUri, SASLMechanism};
use lapin::{ConnectionProperties, ErrorKind, ExchangeKind};
use thread_priority::{
    NormalThreadSchedulePolicy, ThreadPriority, ThreadSchedulePolicy, set_thread_priority_and_policy, thread_native_id,
};

use self::envelope::Envelope;
use self::publisher::Publisher;
use super::net::{Cut, Host, Server};
use super::{Bundling, Connecting, Connection, Endpoint, Fault, Profile, Secrets};
use crate::model::Destination;

/// Two missed heartbeats end a connection, so a half-open one is noticed within a minute.
const HEARTBEAT_SECONDS: u16 = 20;

pub struct Amqp {
    name: String,
    server: Server,
    envelope: Arc<Envelope>,
    /// The size limit that ended the last connection, if one did.
    size_limit: Arc<OnceLock<usize>>,
}

impl Amqp {
    pub fn new(destination: &Destination) -> Result<Self, Fault> {
        Ok(Self {
            name: destination.name.clone(),
            server: Server::of(destination)?,
            envelope: Arc::new(Envelope::new(destination)?),
            size_limit: Arc::default(),
        })
    }
}

impl Endpoint for Amqp {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            // Kept for one connection only, so that a broker restarted with a higher limit is believed.
            let known_limit = std::mem::take(&mut self.size_limit).get().copied();
            let (name, envelope) = (&self.name, &self.envelope);
            let attempt = |server, host| async move {
                let client = Client::open(server, host, name, secrets).await?;
                client.declare(envelope.only_exchange(), envelope.queue.as_ref(), &envelope.binding).await?;
                client.channel.confirm_select(ConfirmSelectOptions::default()).await?;
                Ok(client)
            };
            let client = self.server.any_host(attempt).await?;
            Ok(Box::new(Publisher::new(client, self.envelope.clone(), secrets, known_limit, self.size_limit.clone()))
                as Box<dyn Connection>)
        }
        .boxed()
    }

    fn profile(&self) -> Profile {
        Profile { bundling: Bundling::Sharing(self.envelope.properties().cloned().collect()), ..Profile::default() }
    }
}

pub fn short(text: String) -> Result<ShortString, Fault> {
    ShortString::try_new(text).map_err(|error| Fault(format!("wrong options: {error}")))
}

/// What an exchange is declared as, and how a queue gets all of its messages.
pub struct Binding {
    pub kind: ExchangeKind,
    pub key: ShortString,
}

impl Default for Binding {
    fn default() -> Self {
        Self { kind: ExchangeKind::Topic, key: "#".into() }
    }
}

pub struct Client {
    connection: lapin::Connection,
    pub channel: lapin::Channel,
    _cut: Cut,
}

impl Client {
    pub async fn open(server: Server, host: Host, name: &str, secrets: &Secrets) -> Result<Self, Fault> {
        let mut address: AMQPUri =
            format!("amqp://{host}{}", server.rest).parse().map_err(|error| Fault(format!("wrong URL: {error}")))?;
        let login = &mut address.authority.userinfo;
        server.user.iter().for_each(|user| login.username.clone_from(user));
        secrets.password().into_iter().for_each(|password| login.password = password.into());
        address.query.auth_mechanism = server.is_known_by_certificate(secrets).then_some(SASLMechanism::External);
        address.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        let properties = ConnectionProperties::default().with_connection_name(format!("rowcast {name}").into());

        let tls = if server.tls { Some(RustlsConnector::from(server.tls_config().await?)) } else { None };
        let cut = Cut::default();
        let socket = cut.handle();
        let dial = async move |address: AMQPUri, runtime: async_rs::TokioRuntime| {
            let host = address.authority.host;
            let stream =
                AsyncTcpStream::connect(&runtime, runtime.to_socket_addrs((host.clone(), address.authority.port)))
                    .await?;
            if let AsyncTcpStream::Plain(plain) = &stream {
                socket.hold(plain.get_ref())?;
            }
            let_publishers_finish();
            Ok(if let Some(tls) = &tls { stream.into_rustls(tls, &host).await? } else { stream })
        };
        let connection =
            lapin::Connection::connector(address, async_rs::Runtime::tokio_current(), dial, properties).await?;
        Ok(Self { channel: connection.create_channel().await?, connection, _cut: cut })
    }

    /// Declares what is missing and takes the rest as it is, whatever its arguments.
    pub async fn declare(
        &self,
        exchange: Option<&ShortString>,
        queue: Option<&ShortString>,
        binding: &Binding,
    ) -> lapin::Result<()> {
        // Asking for what is missing closes a channel.
        let mut channel = self.connection.create_channel().await?;
        if let Some(exchange) = exchange {
            let declare = async |channel: &lapin::Channel, passive| {
                let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
                channel.exchange_declare(exchange.clone(), binding.kind.clone(), options, FieldTable::default()).await
            };
            if is_missing(declare(&channel, true).await)? {
                channel = self.connection.create_channel().await?;
                declare(&channel, false).await?;
            }
        }
        if let Some(queue) = queue
            && !has_queue(&channel, queue).await?
        {
            let mut arguments = FieldTable::default();
            arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
            // RabbitMQ 4 drops a message after 20 deliveries by default, and 3 has no value for "never".
            arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
            channel = self.connection.create_channel().await?;
            channel.queue_declare(queue.clone(), QueueDeclareOptions::durable(), arguments).await?;
        }
        if let Some((queue, exchange)) = queue.zip(exchange) {
            let (options, arguments) = (QueueBindOptions::default(), FieldTable::default());
            channel.queue_bind(queue.clone(), exchange.clone(), binding.key.clone(), options, arguments).await?;
        }
        channel.close(200, "done".into()).await
    }

    pub async fn close(&self) {
        let _ = self.connection.close(200, "goodbye".into()).await;
    }
}

/// If not, the broker closes the channel.
pub async fn has_queue(channel: &lapin::Channel, queue: &ShortString) -> lapin::Result<bool> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    Ok(!is_missing(channel.queue_declare(queue.clone(), passive, FieldTable::default()).await.map(drop))?)
}

/// For lapin's own thread, which each publish wakes. As an ordinary thread it would interrupt its publisher every few
/// messages, which costs a fifth of the daemon's CPU and has the broker read in small pieces.
fn let_publishers_finish() {
    const NICENESS_ZERO: u8 = 47;
    let policy = ThreadSchedulePolicy::Normal(NormalThreadSchedulePolicy::Batch);
    let _ = ThreadPriority::try_from(NICENESS_ZERO)
        .map(|priority| set_thread_priority_and_policy(thread_native_id(), priority, policy));
}

fn is_missing(outcome: lapin::Result<()>) -> lapin::Result<bool> {
    match outcome.as_ref().map_err(lapin::Error::kind) {
        Err(ErrorKind::ProtocolError(error)) if *error.kind() == AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND) => {
            Ok(true)
        }
        _ => outcome.map(|()| false),
    }
}

impl From<lapin::Error> for Fault {
    fn from(error: lapin::Error) -> Self {
        match error.kind() {
            ErrorKind::ProtocolError(error) => Self::of(error.get_message()),
            ErrorKind::IOError(error) => Self::of(error),
            _ => Self::of(&error),
        }
    }
}
