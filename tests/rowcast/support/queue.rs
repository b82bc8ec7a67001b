//! A consumer's view of a queue.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind};
use serde_json::Value;
use tokio::runtime::Runtime;

use super::patience;

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

const END: &[u8] = b"end";

#[derive(Clone)]
pub struct Queue {
    pub url: String,
    /// Also the exchange's.
    pub name: String,
}

/// A port that was just probed can stay taken for a moment, by a child that another thread is starting.
pub fn listen() -> (u16, tokio::net::TcpListener) {
    let bind = |port| Some((port, RUNTIME.block_on(tokio::net::TcpListener::bind(("127.0.0.1", port))).ok()?));
    std::iter::repeat_with(super::process::free_port).find_map(bind).unwrap()
}

async fn patiently<T>(answer: impl Future<Output = T>) -> T {
    tokio::time::timeout(patience(), answer).await.expect("the broker is silent")
}

pub fn unique_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("q{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

impl Queue {
    pub fn declare(url: &str, arguments: &[(&str, AMQPValue)], binding: Option<&str>) -> Self {
        let queue = Self { url: url.into(), name: unique_name() };
        let mut table = FieldTable::default();
        arguments.iter().for_each(|(name, value)| _ = table.insert((*name).into(), value.clone()));
        queue.on_channel(async |channel| {
            let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
            channel.exchange_declare(queue.id(), ExchangeKind::Topic, options, FieldTable::default()).await?;
            channel.queue_declare(queue.id(), QueueDeclareOptions::durable(), table).await
        });
        binding.into_iter().for_each(|key| queue.bind(key));
        queue
    }

    pub fn id(&self) -> lapin::types::ShortString {
        self.name.as_str().into()
    }

    #[track_caller]
    pub fn on_channel<T>(&self, work: impl AsyncFnOnce(&Channel) -> lapin::Result<T>) -> T {
        RUNTIME.block_on(patiently(self.with_channel(work))).unwrap()
    }

    async fn with_channel<T>(&self, work: impl AsyncFnOnce(&Channel) -> lapin::Result<T>) -> lapin::Result<T> {
        let connection = patiently(Connection::connect(&self.url, ConnectionProperties::default())).await?;
        let outcome = work(&patiently(connection.create_channel()).await?).await;
        let _ = patiently(connection.close(200, "done".into())).await;
        outcome
    }

    pub fn bind(&self, key: &str) {
        self.on_channel(async |channel| {
            channel.queue_bind(self.id(), self.id(), key.into(), Default::default(), Default::default()).await
        });
    }

    pub async fn depth_on(&self, channel: &Channel) -> lapin::Result<usize> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(channel.queue_declare(self.id(), passive, FieldTable::default()).await?.message_count() as usize)
    }

    pub fn depth(&self) -> usize {
        self.on_channel(async |channel| self.depth_on(channel).await)
    }

    pub fn delete(&self) {
        self.on_channel(async |channel| channel.queue_delete(self.id(), QueueDeleteOptions::default()).await);
    }

    /// Consumes messages for as long as `each` returns true.
    pub fn consume(&self, mut each: impl FnMut(Delivery) -> bool) {
        let consumed = self.with_channel(async |channel| {
            let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
            let mut consumer =
                patiently(channel.basic_consume(self.id(), "".into(), options, FieldTable::default())).await?;
            // For each message, since a long queue on a busy machine takes longer than any one wait.
            while each(patiently(consumer.next()).await.expect("the queue is gone")?) {}
            Ok(())
        });
        RUNTIME.block_on(consumed).unwrap();
    }

    /// Takes every message that is in the queue now.
    pub fn drain(&self, mut each: impl FnMut(Delivery)) {
        self.on_channel(async |channel| {
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
            channel
                .basic_publish("".into(), self.id(), Default::default(), END, BasicProperties::default())
                .await?
                .await
        });
        self.consume(|message| (message.data != END).then(|| each(message)).is_some());
    }

    pub fn messages(&self) -> Vec<Delivery> {
        let mut messages = Vec::new();
        self.drain(|message| messages.push(message));
        messages
    }

    pub fn bodies(&self) -> Vec<String> {
        let mut bodies = Vec::new();
        self.drain(|message| bodies.push(String::from_utf8(message.data).unwrap()));
        bodies
    }

    pub fn events(&self) -> Vec<Value> {
        self.bodies().iter().map(|body| serde_json::from_str(body).unwrap()).collect()
    }

    /// The control number and `key.id` of every message in the queue, without holding the messages.
    pub fn numbered_ids(&self) -> Vec<(i64, i64)> {
        let mut pairs = Vec::new();
        self.drain(|message| {
            let event: Value = serde_json::from_slice(&message.data).unwrap();
            pairs.push((event["control_number"].as_i64().unwrap(), event["key"]["id"].as_i64().unwrap()));
        });
        pairs
    }

    pub fn ids(&self) -> Vec<i64> {
        self.numbered_ids().into_iter().map(|(_, id)| id).collect()
    }
}
