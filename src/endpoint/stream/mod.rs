//! RabbitMQ streams and super streams, over the native protocol.
//!
//! The broker drops a message whose id is not above the last from the same named publisher. Only within a lane do
//! control numbers rise, so each lane is a publisher of its own, with the control number as the id. What comes out
//! of order (a retry, a resend, a replay) goes through a publisher without a name, which the broker never filters.
//! A publisher's id is used again only when nothing is unconfirmed, so no message can be stored after a lost one.

mod answer;
mod wire;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rabbitmq_stream_protocol::codec::Encoder;
use rabbitmq_stream_protocol::commands::close::CloseRequest;
use rabbitmq_stream_protocol::commands::declare_publisher::DeclarePublisherCommand;
use rabbitmq_stream_protocol::commands::delete_publisher::DeletePublisherCommand;
use rabbitmq_stream_protocol::commands::heart_beat::HeartBeatCommand;
use rabbitmq_stream_protocol::commands::publish::PublishCommand;
use rabbitmq_stream_protocol::types::PublishedMessage;
use rabbitmq_stream_protocol::{ResponseCode, message};
use serde::Deserialize;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;

use self::answer::Answer;
use self::wire::{Inbox, Outbox, Wire};
use super::address::{Headers, Properties, Property};
use super::net::{Cut, Server};
use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Outcome, Profile, Receipt, Secrets,
};
use crate::model::{Destination, EntityId};

/// The seed with which RabbitMQ's own clients pick a partition.
const PARTITION_SEED: u32 = 104_729;
/// A publish frame without its messages, and a message's id and length, with room to spare.
const FRAME_OVERHEAD: usize = 64;

#[derive(Deserialize)]
struct Options {
    stream: Option<String>,
    partitions: Option<usize>,
    #[serde(default)]
    headers: Headers,
}

pub struct Stream {
    server: Server,
    name: String,
    identity: String,
    options: Options,
}

impl Stream {
    pub fn new(destination: &Destination) -> Result<Self, Fault> {
        Ok(Self {
            server: Server::of(destination)?,
            name: destination.name.clone(),
            // Its records have other ids, and so need publishers of their own.
            identity: format!("{}{}", destination.identity, if destination.is_debezium() { "-records" } else { "" }),
            options: super::options(destination)?,
        })
    }
}

impl Endpoint for Stream {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            let (name, Options { stream, partitions, headers }) = (&self.name, &self.options);
            let stream = &stream.clone().unwrap_or_else(|| format!("rowcast.{name}"));
            let attempt = |server: Server, host| async move {
                let mut wire = Wire::open(&server, &host, name, secrets).await?;
                Ok((wire.declare(stream, *partitions).await?, wire))
            };
            let (streams, Wire { inbox, outbox, frame_bytes, cut }) = self.server.any_host(attempt).await?;
            let (outstanding, mut reader) = (Arc::new(watch::Sender::new(Outstanding::default())), JoinSet::new());
            reader.spawn(read(inbox, outstanding.clone()));
            let writer = Mutex::new(Writer { outbox, publishers: HashMap::new(), unnamed: 0 });
            let (identity, headers) = (self.identity.clone(), headers.clone());
            let producer =
                Producer { writer, outstanding, streams, identity, headers, frame_bytes, _ends: (reader, cut) };
            Ok(Box::new(producer) as Box<dyn Connection>)
        }
        .boxed()
    }

    /// A replayed bundle may start at another event, and the broker could not tell what it repeats.
    fn profile(&self) -> Profile {
        Profile { bundling: Bundling::Never, ..Profile::default() }
    }
}

fn publishing_id(message: &Message) -> u64 {
    const MOST_RECORDS: u64 = 4;
    let number = message.event.number.0 as u64;
    message.record.as_ref().map_or(number, |(place, _)| number * MOST_RECORDS + u64::from(*place))
}

/// A publisher and a publishing id.
type PublishingId = (u8, u64);

#[derive(Default)]
struct Outstanding {
    unconfirmed: HashSet<PublishingId, foldhash::fast::FixedState>,
    fault: Option<Fault>,
}

async fn read(mut inbox: Inbox, outstanding: Arc<watch::Sender<Outstanding>>) {
    let fault = loop {
        match inbox.next().await {
            Ok(Answer::Confirmed { publisher, ids }) => {
                outstanding.send_modify(|outstanding| {
                    ids.into_iter().for_each(|id| _ = outstanding.unconfirmed.remove(&(publisher, id)))
                });
            }
            Ok(Answer::StreamChanged) => break Fault("the stream was deleted, or lost its leader".into()),
            Ok(other) => match other.check("publish") {
                Ok(()) => {}
                Err(fault) => break fault,
            },
            Err(fault) => break fault,
        }
    };
    outstanding.send_modify(|outstanding| outstanding.fault = Some(fault));
}

struct Writer {
    outbox: Outbox,
    /// By lane and partition.
    publishers: HashMap<(Option<EntityId>, usize), u8>,
    /// The last id of a message outside its lane.
    unnamed: u64,
}

struct Producer {
    writer: Mutex<Writer>,
    outstanding: Arc<watch::Sender<Outstanding>>,
    streams: Vec<String>,
    identity: String,
    headers: Headers,
    frame_bytes: usize,
    _ends: (JoinSet<()>, Cut),
}

/// Neighbours for one publisher, which travel in one frame.
#[derive(Default)]
struct Run {
    route: Option<((Option<EntityId>, usize), u8)>,
    messages: Vec<PublishedMessage>,
    bytes: usize,
}

impl Producer {
    fn encode(&self, message: &Message, properties: &Properties<'_>) -> Result<message::Message, String> {
        let mut builder = message::Message::builder()
            .body(message.body())
            .properties()
            .message_id(message.id())
            .subject(&*message.event.name)
            .content_type(message.content_type)
            .message_builder();
        for (name, value) in self.headers.of(properties)? {
            builder = builder.application_properties().insert(name, &*value).message_builder();
        }
        let encoded = builder.build();
        let room =
            (self.frame_bytes + message.body().len()).saturating_sub(encoded.encoded_size() as usize + FRAME_OVERHEAD);
        message.too_large(room, "the most that fits the broker's stream.frame_max").map_or(Ok(encoded), Err)
    }

    /// Each message's id, or why it has none.
    async fn publish(&self, messages: &[Message]) -> Result<Vec<Result<PublishingId, String>>, Fault> {
        let (writer, mut run) = (&mut *self.writer.lock().await, Run::default());
        let mut ids = Vec::with_capacity(messages.len());
        for message in messages {
            let properties = Properties::of_message(message);
            let encoded = match self.encode(message, &properties) {
                Ok(encoded) => encoded,
                Err(cause) => {
                    ids.push(Err(cause));
                    continue;
                }
            };
            let (route, bytes) = ((message.lane, self.partition(&properties)), encoded.encoded_size() as usize + 12);
            let publisher = match run.route {
                Some((same, publisher)) if same == route && run.bytes + bytes + FRAME_OVERHEAD <= self.frame_bytes => {
                    publisher
                }
                _ => {
                    self.finish(std::mem::take(&mut run), writer)?;
                    run.route.insert((route, self.publisher(route, writer).await?)).1
                }
            };
            writer.unnamed += 1;
            let id = if message.lane.is_some() { publishing_id(message) } else { writer.unnamed };
            run.messages.push(PublishedMessage::new(id, encoded, None));
            run.bytes += bytes;
            ids.push(Ok((publisher, id)));
        }
        self.finish(run, writer)?;
        writer.outbox.flush().await.map(|()| ids)
    }

    fn partition(&self, properties: &Properties<'_>) -> usize {
        let key = || properties.get(&Property::Key).unwrap_or_default();
        match self.streams.len() {
            1 => 0,
            partitions => murmur3::murmur3_32_of_slice(key().as_bytes(), PARTITION_SEED) as usize % partitions,
        }
    }

    fn finish(&self, run: Run, writer: &mut Writer) -> Result<(), Fault> {
        let Some((_, publisher)) = run.route else { return Ok(()) };
        self.outstanding.send_if_modified(|outstanding| {
            outstanding.unconfirmed.extend(run.messages.iter().map(|message| (publisher, message.publishing_id())));
            false
        });
        writer.outbox.push(PublishCommand::new(publisher, run.messages, 1))
    }

    /// Declares it if need be, without waiting for the answer: a refusal fails what follows.
    async fn publisher(&self, route: (Option<EntityId>, usize), writer: &mut Writer) -> Result<u8, Fault> {
        if let Some(&publisher) = writer.publishers.get(&route) {
            return Ok(publisher);
        }
        if writer.publishers.len() > u8::MAX.into() {
            writer.outbox.flush().await?;
            self.until(|outstanding| outstanding.unconfirmed.is_empty()).await?;
            writer.publishers.drain().try_for_each(|(_, id)| writer.outbox.push(DeletePublisherCommand::new(0, id)))?;
        }
        let (publisher, name) =
            (writer.publishers.len() as u8, route.0.map(|lane| format!("rowcast-{}-{}", self.identity, lane.0)));
        writer.publishers.insert(route, publisher);
        writer.outbox.push(DeclarePublisherCommand::new(0, publisher, name, self.streams[route.1].clone()))?;
        Ok(publisher)
    }

    async fn until(&self, mut holds: impl FnMut(&Outstanding) -> bool) -> Result<(), Fault> {
        let (mut changes, mut held) = (self.outstanding.subscribe(), false);
        let outstanding = changes.wait_for(|outstanding| {
            held = holds(outstanding);
            held || outstanding.fault.is_some()
        });
        let fault = outstanding.await.map_err(Fault::of)?.fault.clone();
        fault.filter(|_| !held).map_or(Ok(()), Err)
    }

    async fn receipt(&self, ids: Vec<Result<PublishingId, String>>) -> Receipt {
        let (mut ids, mut receipt) = (ids.into_iter().peekable(), Receipt::default());
        let settled = self.until(|outstanding| {
            while let Some(id) = ids.next_if(|id| !id.as_ref().is_ok_and(|it| outstanding.unconfirmed.contains(it))) {
                receipt.push(id.map_or_else(Outcome::Refused, |_| Outcome::Accepted));
            }
            ids.peek().is_none()
        });
        Receipt { fault: settled.await.err(), ..receipt }
    }

    async fn beat(&self) -> Result<(), Fault> {
        loop {
            tokio::time::sleep(Duration::from_secs(wire::HEARTBEAT_SECONDS.into()) / 2).await;
            let outbox = &mut self.writer.lock().await.outbox;
            outbox.push(HeartBeatCommand::default())?;
            outbox.flush().await?;
        }
    }
}

impl Connection for Producer {
    #[expect(clippy::async_yields_async, reason = "the confirms are awaited while later batches are sent")]
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        async move {
            match self.publish(&messages).await {
                Ok(ids) => self.receipt(ids).boxed(),
                Err(fault) => async { Receipt::of_all(0, Err(fault)) }.boxed(),
            }
        }
        .boxed()
    }

    fn news(&self) -> BoxFuture<'_, News> {
        async {
            let ended = tokio::select! { ended = self.until(|_| false) => ended, ended = self.beat() => ended };
            News::Lost(ended.err().unwrap_or_else(|| Fault("the broker closed the connection".into())))
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        async {
            let outbox = &mut self.writer.lock().await.outbox;
            let _ = outbox.push(CloseRequest::new(0, ResponseCode::Ok, "goodbye".into()));
            let _ = (outbox.flush().await, self.until(|_| false).await);
        }
        .boxed()
    }
}
