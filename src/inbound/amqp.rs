//! Consumes a RabbitMQ queue, and has the database raise each message once.
//!
//! A message is acknowledged only after the commit that raised or logged it is durable. A queue may drop a message
//! that is delivered too often, so one that the database cannot take is held and tried again, and not given back.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::endpoint::amqp::{Client, short};
use crate::endpoint::database::{self, HANDLED_PER_TRANSACTION};
use crate::endpoint::net::{CONNECT_LIMIT, Server};
use crate::endpoint::{Fault, Secrets};
use crate::model::Destination;
use crate::postgres::{Error, Session, Settings, within};
use crate::store::serve;

const PREFETCH: u16 = 4 * HANDLED_PER_TRANSACTION as u16;
const RETRY_WAIT: Duration = Duration::from_millis(500);
/// How long messages are held while the daemon does not lead, after which another may be leading and want them.
const HOLD_LIMIT: Duration = Duration::from_secs(30);

/// The database, for as long as the daemon leads on it. In between, it might turn out to be a copy.
pub type Database = watch::Receiver<Option<Settings>>;

#[derive(Deserialize)]
struct Options {
    queue: String,
    exchange: Option<String>,
}

#[derive(Clone)]
pub struct Listener {
    name: String,
    server: Server,
    database: Database,
    queue: ShortString,
    exchange: Option<ShortString>,
}

pub struct Listening {
    listener: Listener,
    client: Client,
    session: Option<Session>,
}

impl Listener {
    pub fn new(destination: &Destination, database: &Database) -> Result<Self, Fault> {
        let Options { queue, exchange } = crate::endpoint::options(destination)?;
        Ok(Self {
            name: destination.name.clone(),
            server: Server::of(destination)?,
            database: database.clone(),
            queue: short(queue)?,
            exchange: exchange.map(short).transpose()?,
        })
    }

    pub async fn connect(&mut self, secrets: &Secrets) -> Result<Listening, Fault> {
        let database = self.leading().await?;
        let (name, exchange, queue) = (&self.name, self.exchange.as_ref(), &self.queue);
        let attempt = |server, host| async move {
            let client = Client::open(server, host, name, secrets).await?;
            client.declare(exchange, Some(queue), &Default::default()).await?;
            client.channel.basic_qos(PREFETCH, BasicQosOptions::default()).await?;
            Ok(client)
        };
        let client = self.server.any_host(attempt).await?;
        let mut listening = Listening { listener: self.clone(), client, session: None };
        // No message is taken while the database would refuse every one.
        within(CONNECT_LIMIT, listening.receive(&database, &[])).await?;
        Ok(listening)
    }

    async fn leading(&mut self) -> Result<Settings, Fault> {
        let database = self.database.wait_for(Option::is_some).await.ok().and_then(|database| database.clone());
        database.ok_or_else(|| Fault("the daemon is stopping".into()))
    }
}

impl Listening {
    /// Returns only with a fault. `report` hears why a batch is held, and then that it no longer is.
    pub async fn consume(&mut self, mut report: impl FnMut(Option<Fault>)) -> Result<(), Fault> {
        let (queue, options) = (self.listener.queue.clone(), BasicConsumeOptions::default());
        let consumer = self.client.channel.basic_consume(queue, "".into(), options, FieldTable::default()).await?;
        let mut batches = consumer.ready_chunks(2 * HANDLED_PER_TRANSACTION);
        while let Some(batch) = batches.next().await {
            let batch = batch.into_iter().collect::<lapin::Result<Vec<_>>>()?;
            self.hold_until_received(&batch, &mut report).await?;
            let last = batch.last().map_or(0, |message| message.delivery_tag);
            self.client.channel.basic_ack(last, BasicAckOptions { multiple: true }).await?;
            report(None);
        }
        Err(Fault("the broker cancelled the consumer: its queue may have been deleted".into()))
    }

    pub async fn close(&self) {
        self.client.close().await;
    }

    async fn hold_until_received(
        &mut self,
        batch: &[Delivery],
        report: &mut impl FnMut(Option<Fault>),
    ) -> Result<(), Fault> {
        loop {
            // An earlier term's session may be on a server that is no longer the primary.
            if self.listener.database.has_changed().unwrap_or(true) {
                self.session = None;
            }
            let away = |_| Fault("the daemon has lost the database, and gave the messages back to their queue".into());
            let database = timeout(HOLD_LIMIT, self.listener.leading()).await.map_err(away)??;
            let mut term = self.listener.database.clone();
            tokio::select! {
                received = self.receive(&database, batch) => match received {
                    Ok(()) => return Ok(()),
                    Err(error) => report(Some(error.into())),
                },
                _ = term.changed() => {}
            }
            sleep(RETRY_WAIT).await;
        }
    }

    async fn receive(&mut self, database: &Settings, batch: &[Delivery]) -> Result<(), Error> {
        let session = match self.session.take().filter(|session| !session.is_closed()) {
            Some(session) => session,
            None => database::session(database, "on").await?,
        };
        let session = self.session.insert(session);
        // Escaped, so that any id fits any database's encoding.
        let text = |text: &Option<ShortString>| text.as_ref().map(|text| text.as_str().escape_default().to_string());
        let ids: Vec<_> = batch.iter().map(|message| text(message.properties.message_id())).collect();
        let types_and_bodies = batch.iter().flat_map(|message| {
            [message.properties.kind().as_ref().map(|kind| kind.as_str().as_bytes()), Some(&*message.data)]
        });
        let given = serde_json::json!({"listener": self.listener.name, "ids": ids});
        serve(session, "receive", &given, &types_and_bodies.collect::<Vec<_>>()).await
    }
}
