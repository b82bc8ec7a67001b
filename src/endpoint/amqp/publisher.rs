//! Publishes on one channel, pipelined and confirmed.
//!
//! lapin attaches a returned message to whichever confirm resolves next, which may be an earlier publish's.
//! So returns are kept for the whole channel, no confirm is dropped, and batches are judged in order, each only once
//! all of its confirms are in. Ids and bodies can both repeat, so a return is known by all that was sent.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{BoxFuture, maybe_done};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use lapin::options::BasicPublishOptions;
use lapin::protocol::AMQPErrorKind;
use lapin::types::{FieldTable, ShortString};
use lapin::{ErrorKind, PublisherConfirm};
use tokio::sync::Mutex;

use super::Client;
use super::envelope::{Address, Envelope};
use crate::endpoint::{Confirms, Connection, Fault, Message, News, Outcome, Receipt, Secrets};

/// How many messages are handed to lapin's thread at once: enough to share a wake-up, few enough to stay in cache.
const CHUNK: usize = 128;
const NACK: &str = "the broker refused a message: a queue is full or unavailable";

/// A message's confirm, until its outcome is known.
type Published = Result<PublisherConfirm, Outcome>;

/// A message's exchange, routing key, id and body.
type Sent = (ShortString, ShortString, Option<ShortString>, Vec<u8>);

pub struct Publisher {
    client: Client,
    envelope: Arc<Envelope>,
    size_limit: Option<usize>,
    next_size_limit: Arc<OnceLock<usize>>,
    static_headers: FieldTable,
    /// Where each topic has an exchange: those that have been declared.
    declared: Mutex<HashSet<ShortString>>,
    /// With how many times.
    returned: Mutex<HashMap<Sent, usize>>,
    events: Mutex<BoxStream<'static, lapin::Event>>,
}

impl Publisher {
    pub(super) fn new(
        client: Client,
        envelope: Arc<Envelope>,
        secrets: &Secrets,
        size_limit: Option<usize>,
        next_size_limit: Arc<OnceLock<usize>>,
    ) -> Self {
        let events = Mutex::new(client.connection.events_listener().boxed());
        let (static_headers, (declared, returned)) = (envelope.static_headers(secrets), Default::default());
        Self { client, envelope, size_limit, next_size_limit, static_headers, declared, returned, events }
    }

    fn is_open(&self) -> bool {
        self.client.channel.status().connected()
    }

    /// Or why the broker could never take the message.
    fn address(&self, message: &Message) -> Result<Address, String> {
        let excess = self.size_limit.and_then(|limit| message.too_large(limit, "the broker's max_message_size"));
        excess.map_or_else(|| self.envelope.address(message, self.static_headers.clone()), Err)
    }

    /// Publishing to an exchange that is missing would close the channel.
    async fn declare_exchanges(&self, addresses: &mut [Result<Address, Outcome>]) {
        let (mut declared, Envelope { queue, binding, .. }) = (self.declared.lock().await, &*self.envelope);
        for address in addresses {
            let Ok(Address { exchange, .. }) = address else { continue };
            if declared.contains(exchange) {
                continue;
            }
            match self.client.declare(Some(exchange), queue.as_ref(), binding).await {
                Ok(()) => _ = declared.insert(exchange.clone()),
                Err(error) => {
                    let is_its_own = is_of_channel(&error);
                    let fault = self.fault(error);
                    *address = Err(if is_its_own { Outcome::Refused(fault.0) } else { Outcome::Failed(fault) });
                }
            }
        }
    }

    /// Returns once the messages are written to the socket.
    async fn publish<'a>(&'a self, messages: &'a [Message], published: &mut Vec<Published>) {
        let options = BasicPublishOptions { mandatory: self.envelope.mandatory, immediate: false };
        let mut addresses: Vec<_> = messages.iter().map(|it| self.address(it).map_err(Outcome::Refused)).collect();
        if self.envelope.only_exchange().is_none() {
            self.declare_exchanges(&mut addresses).await;
        }
        let queue = |(message, address): (&'a Message, Result<_, _>)| {
            let Address { exchange, routing_key, properties } = address?;
            let publish = self.client.channel.basic_publish(exchange, routing_key, options, message.body(), properties);
            let mut write = Box::pin(maybe_done(publish));
            // The first poll queues the frames, so they go in order.
            (&mut write).now_or_never();
            Ok(write)
        };
        let mut writes: Vec<Result<_, Outcome>> = messages.iter().zip(addresses).map(queue).collect();
        // The last one first, so that all cost one wake-up.
        for write in writes.iter_mut().flatten().rev() {
            write.await;
        }
        published.extend(writes.into_iter().filter_map(|write| match write {
            Ok(mut write) => Some(write.as_mut().take_output()?.map_err(|error| Outcome::Failed(self.fault(error)))),
            Err(outcome) => Some(Err(outcome)),
        }));
    }

    /// An oversized message closes the channel and fails its neighbours alike; only the text tells the limit.
    fn fault(&self, error: lapin::Error) -> Fault {
        let fault = Fault::from(error);
        let limit = fault.0.split_once("is larger than").and_then(|(_, rest)| rest.rsplit(' ').next()?.parse().ok());
        if let Some(limit) = limit {
            let _ = self.next_size_limit.set(limit);
        }
        fault
    }

    async fn receipt(&self, messages: Vec<Message>, published: Vec<Published>) -> Receipt {
        let (mut returned, mut outcomes) = (self.returned.lock().await, Vec::with_capacity(messages.len()));
        // The last one first, so that a whole batch costs one wake-up.
        for published in published.into_iter().rev() {
            outcomes.push(match published {
                Ok(confirm) => match confirm.await {
                    Ok(confirmation) => {
                        let acknowledged = confirmation.is_ack();
                        if let Some(it) = confirmation.take_message().map(|message| message.delivery) {
                            let id = it.properties.message_id().clone();
                            *returned.entry((it.exchange, it.routing_key, id, it.data)).or_default() += 1;
                        }
                        if acknowledged { Outcome::Accepted } else { Outcome::Full(NACK.into()) }
                    }
                    Err(error) => Outcome::Failed(self.fault(error)),
                },
                Err(outcome) => outcome,
            });
        }
        let judge = |(message, outcome): (&Message, _)| match outcome {
            Outcome::Accepted if !returned.is_empty() => self.take_return(message, &mut returned).unwrap_or(outcome),
            other => other,
        };
        messages.iter().zip(outcomes.into_iter().rev()).map(judge).collect()
    }

    fn take_return(&self, message: &Message, returned: &mut HashMap<Sent, usize>) -> Option<Outcome> {
        let Address { exchange, routing_key, properties } = self.address(message).ok()?;
        let sent = (exchange, routing_key, properties.message_id().clone(), message.body().to_vec());
        let times = returned.remove(&sent)?;
        // A json value can hold characters that its database cannot store.
        let cause =
            format!("unroutable: no queue is bound to exchange {} for {}", sent.0, sent.1.as_str().escape_default());
        returned.extend((times > 1).then_some((sent, times - 1)));
        Some(Outcome::Refused(cause))
    }
}

fn is_of_channel(error: &lapin::Error) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(error) if matches!(error.kind(), AMQPErrorKind::Soft(_)))
}

impl Connection for Publisher {
    #[expect(clippy::async_yields_async, reason = "the confirms are awaited while later batches are sent")]
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        async move {
            let mut published = Vec::with_capacity(messages.len());
            for chunk in messages.chunks(CHUNK) {
                self.publish(chunk, &mut published).await;
            }
            self.receipt(messages, published).boxed()
        }
        .boxed()
    }

    fn size_limit(&self) -> Option<usize> {
        self.size_limit
    }

    fn news(&self) -> BoxFuture<'_, News> {
        async {
            let mut events = self.events.lock().await;
            loop {
                match tokio::time::timeout(Duration::from_secs(1), events.next()).await {
                    Ok(Some(lapin::Event::ConnectionBlocked(reason))) => return News::Blocked(Some(reason)),
                    Ok(Some(lapin::Event::ConnectionUnblocked)) => return News::Blocked(None),
                    // Declaring has channels of its own, and closes them by asking for what is missing.
                    Ok(Some(lapin::Event::Error(error))) if is_of_channel(&error) && self.is_open() => {}
                    Ok(Some(lapin::Event::Error(error))) => return News::Lost(self.fault(error)),
                    Ok(Some(_)) => {}
                    Err(_) if self.is_open() => {}
                    Ok(None) | Err(_) => return News::Lost(Fault("the broker closed the connection".into())),
                }
            }
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.client.close().boxed()
    }
}
