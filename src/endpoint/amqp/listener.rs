//! Events coming in: consumes a queue, and has the database raise each message once.
//!
//! A message is acknowledged only after the commit that raised or logged it is durable. A listener is an endpoint
//! that is never sent to, so it shares their secrets, backoff, pauses and health.

use futures_util::future::{BoxFuture, pending};
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use lapin::types::{FieldTable, ShortString};
use serde::Deserialize;
use tokio_postgres::types::Type;

use super::{Client, server, short};
use crate::endpoint::database::{self, HANDLED_PER_TRANSACTION};
use crate::endpoint::net::Server;
use crate::endpoint::{Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Receipt, Secrets, in_turn};
use crate::model::Destination;
use crate::postgres::{Error, Session, Settings};

const PREFETCH: u16 = 4 * HANDLED_PER_TRANSACTION as u16;

#[derive(Deserialize)]
struct Options {
    queue: String,
    exchange: Option<String>,
    #[serde(default)]
    paused: bool,
}

#[derive(Clone)]
pub struct Listener {
    name: String,
    server: Server,
    database: Settings,
    queue: ShortString,
    exchange: Option<ShortString>,
    paused: bool,
}

struct Listening {
    listener: Listener,
    client: Client,
    session: Session,
}

impl Listener {
    pub fn new(destination: &Destination, database: &Settings) -> Result<Self, Fault> {
        let Options { queue, exchange, paused } = crate::endpoint::options(destination)?;
        Ok(Self {
            name: destination.name.clone(),
            server: server(destination),
            database: database.clone(),
            queue: short(queue)?,
            exchange: exchange.map(short).transpose()?,
            paused,
        })
    }
}

impl Endpoint for Listener {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            let (name, exchange, queue) = (&self.name, self.exchange.as_ref(), &self.queue);
            let attempt = |server, host| async move {
                let mut client = Client::open(server, host, name, secrets).await?;
                client.declare(exchange, Some(queue)).await?;
                client.channel.basic_qos(PREFETCH, BasicQosOptions::default()).await?;
                Ok(client)
            };
            let client = self.server.any_host(attempt).await?;
            let listening =
                Listening { listener: self.clone(), client, session: database::session(&self.database, "on").await? };
            // A queue may drop a message that is delivered too often, so none is taken while the database would refuse it.
            listening.receive(&[]).await?;
            Ok(Box::new(listening) as Box<dyn Connection>)
        }
        .boxed()
    }
}

impl Listening {
    async fn consume(&self) -> Result<(), Fault> {
        if self.listener.paused {
            return pending().await;
        }
        let (queue, options) = (self.listener.queue.clone(), BasicConsumeOptions::default());
        let consumer = self.client.channel.basic_consume(queue, "".into(), options, FieldTable::default()).await?;
        let mut batches = consumer.ready_chunks(2 * HANDLED_PER_TRANSACTION);
        while let Some(batch) = batches.next().await {
            let batch = batch.into_iter().collect::<lapin::Result<Vec<_>>>()?;
            self.receive(&batch).await?;
            let last = batch.last().map_or(0, |message| message.delivery_tag);
            self.client.channel.basic_ack(last, BasicAckOptions { multiple: true }).await?;
        }
        Ok(())
    }

    async fn receive(&self, batch: &[Delivery]) -> Result<(), Error> {
        // Escaped, so that any id fits any database's encoding.
        let text = |text: &Option<ShortString>| text.as_ref().map(|text| text.as_str().escape_default().to_string());
        let ids: Vec<_> = batch.iter().map(|message| text(message.properties.message_id())).collect();
        let types: Vec<_> =
            batch.iter().map(|message| Some(message.properties.kind().as_ref()?.as_str().as_bytes())).collect();
        let bodies: Vec<_> = batch.iter().map(|message| &*message.data).collect();
        let call = "select rowcast._receive($1, $2, $3, $4)";
        let name = &self.listener.name;
        self.session
            .query_typed(
                call,
                &[
                    (name, Type::TEXT),
                    (&ids, Type::TEXT_ARRAY),
                    (&types, Type::BYTEA_ARRAY),
                    (&bodies, Type::BYTEA_ARRAY),
                ],
            )
            .await?;
        Ok(())
    }
}

impl Connection for Listening {
    fn send(&self, _: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        in_turn(async { Receipt::of_all(0, Err(Fault("a listener takes no events".into()))) })
    }

    fn news(&self) -> BoxFuture<'_, News> {
        let cancelled = || Fault("the broker cancelled the consumer: its queue may have been deleted".into());
        self.consume().map(move |ended| News::Lost(ended.err().unwrap_or_else(cancelled))).boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.client.close().boxed()
    }
}
