//! Kafka through librdkafka: an idempotent producer with `acks=all`, so a partition keeps the order of its sends.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, pending, ready};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{DeliveryFuture, FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, ClientContext};
use serde::Deserialize;
use tokio::sync::watch;

use super::address::{Headers, Properties, Property, Template};
use super::net::{CONNECT_LIMIT, Server};
use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Outcome, Profile, Receipt, Secrets,
};
use crate::blocking;
use crate::model::Destination;

const NO_TOPIC: &str = "unroutable: there is no topic";
/// librdkafka's `message.max.bytes`.
const DEFAULT_SIZE_LIMIT: usize = 1_000_000;

/// The endpoint's `properties` may replace these.
const DEFAULTS: [(&str, &str); 6] = [
    // The Java client's, so that other producers put a key in the same partition.
    ("partitioner", "murmur2_random"),
    ("compression.type", "lz4"),
    ("linger.ms", "1"),
    ("message.timeout.ms", "25000"),
    ("topic.metadata.propagation.max.ms", "5000"),
    ("socket.keepalive.enable", "true"),
];

/// Event Hubs takes no lz4, and silently drops a connection that is idle for four minutes.
const EVENT_HUBS_DEFAULTS: [(&str, &str); 2] = [("compression.type", "none"), ("metadata.max.age.ms", "180000")];

const FILE_PROPERTIES: [&str; 5] =
    ["ssl.ca.location", "ssl.certificate.location", "ssl.crl.location", "ssl.key.location", "ssl.keystore.location"];

#[derive(Deserialize)]
struct Options {
    topic: Option<String>,
    #[serde(default)]
    headers: Headers,
    #[serde(default)]
    properties: BTreeMap<String, serde_json::Value>,
}

pub struct Kafka {
    name: String,
    server: Server,
    topic: Template,
    options: Options,
}

impl Kafka {
    pub fn new(destination: &Destination) -> Result<Self, Fault> {
        let (options, name): (Options, _) = (super::options(destination)?, destination.name.clone());
        let usual = if destination.is_debezium() { "{topic}".into() } else { format!("rowcast.{name}.{{entity}}") };
        let topic = Template::parse(options.topic.as_ref().unwrap_or(&usual));
        Ok(Self { server: Server::of(destination)?, name, topic, options })
    }

    fn config(&self, secrets: &Secrets) -> ClientConfig {
        let Server { user, hosts, tls, ca_file, identity, .. } = &self.server;
        let mut config: ClientConfig = DEFAULTS.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        if hosts.iter().any(|host| host.name.to_lowercase().contains(".servicebus.")) {
            config.extend(EVENT_HUBS_DEFAULTS.map(|(name, value)| (name.into(), value.into())));
        }
        let protocol =
            format!("{}{}", if user.is_some() { "sasl_" } else { "" }, if *tls { "ssl" } else { "plaintext" });
        config.set("client.id", format!("rowcast-{}", self.name)).set("security.protocol", protocol);
        if let Some(user) = user {
            config.set("sasl.mechanism", "PLAIN").set("sasl.username", user);
            config.set("sasl.password", secrets.password().unwrap_or_default());
        }
        ca_file.iter().for_each(|path| _ = config.set("ssl.ca.location", path));
        if let Some((certificate, key)) = identity {
            config.set("ssl.certificate.location", certificate).set("ssl.key.location", key);
        }
        for (name, value) in &self.options.properties {
            // The two spellings are one property, and librdkafka would take either.
            let name =
                name.replace("sasl.mechanisms", "sasl.mechanism").replace("compression.codec", "compression.type");
            config.set(name, value.as_str().map_or_else(|| value.to_string(), |text| secrets.fill(text)));
        }
        config.set("bootstrap.servers", hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
        config.set("enable.idempotence", "true").set("acks", "all").set_log_level(RDKafkaLogLevel::Error);
        config
    }
}

/// librdkafka would read a file without end, and could not say which one it was.
async fn check_files(config: &ClientConfig) -> Result<(), Fault> {
    for property in FILE_PROPERTIES {
        if let Some(path) = config.get(property)
            && let Err(error) = blocking::read(Path::new(path)).await
            && matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::FileTooLarge)
        {
            return Err(Fault(format!("cannot read {path}: {error}")));
        }
    }
    Ok(())
}

/// What librdkafka says apart from any message.
#[derive(Default)]
struct Reports {
    last_error: watch::Sender<String>,
    all_down: tokio::sync::Notify,
}

struct Context(Arc<Reports>);

impl ClientContext for Context {
    fn error(&self, error: KafkaError, reason: &str) {
        match error.rdkafka_error_code() {
            Some(Code::AllBrokersDown | Code::Fatal) => self.0.all_down.notify_one(),
            // Without the time that an attempt took, so that an outage is logged once.
            _ => _ = self.0.last_error.send_replace(reason.split(" (after ").next().unwrap_or(reason).into()),
        }
    }
}

impl Reports {
    fn fault(&self, what: &str) -> Fault {
        Fault::of(format_args!("{what}: {}", *self.last_error.borrow()))
    }
}

impl Endpoint for Kafka {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            let config = self.config(secrets);
            check_files(&config).await?;
            let (topic, headers) = (self.topic.clone(), self.options.headers.clone());
            let created = blocking::call(format!("producer {}", self.name), move || Sink::new(&config, topic, headers));
            let sink = created.await.map_err(|error| Fault(format!("cannot create the producer: {error}")))??;
            let probe = sink.producer.clone();
            let answers = move || probe.is_some_and(|probe| probe.client().fetch_cluster_id(CONNECT_LIMIT).is_some());
            tokio::select! {
                Ok(true) = tokio::task::spawn_blocking(answers) => Ok(Box::new(sink) as Box<dyn Connection>),
                _ = tokio::time::timeout(CONNECT_LIMIT, sink.reports.all_down.notified()) => Err(sink.reports.fault("cannot connect")),
            }
        }
        .boxed()
    }

    fn profile(&self) -> Profile {
        let shared = self.topic.properties().chain(self.options.headers.properties()).cloned().chain([Property::Key]);
        Profile { bundling: Bundling::Sharing(shared.collect()), ..Profile::default() }
    }
}

struct Sink {
    /// Until it is dropped.
    producer: Option<FutureProducer<Context>>,
    size_limit: Option<usize>,
    reports: Arc<Reports>,
    topic: Template,
    headers: Headers,
}

impl Sink {
    /// Blocks, since librdkafka reads its files and starts its threads.
    fn new(config: &ClientConfig, topic: Template, headers: Headers) -> Result<Self, Fault> {
        // Or OpenSSL frees its state at exit, under the threads of producers that are still ending.
        openssl_sys::init();
        let reports = Arc::new(Reports::default());
        let producer = config.create_with_context(Context(reports.clone())).map_err(|error| match error {
            // Its own text quotes the value.
            KafkaError::ClientConfig(_, cause, name, _) => {
                Fault::of(format_args!("the property {name} is wrong: {cause}"))
            }
            other => Fault::of(other),
        })?;
        let size_limit = config.get("message.max.bytes").map_or(Some(DEFAULT_SIZE_LIMIT), |bytes| bytes.parse().ok());
        Ok(Self { producer: Some(producer), size_limit, reports, topic, headers })
    }

    fn produce(&self, producer: &FutureProducer<Context>, message: &Message) -> Result<DeliveryFuture, Outcome> {
        let (properties, id) = (Properties::of_message(message), message.id());
        let (topic, key) = (topic_name(&self.topic.fill(&properties)), properties.get(&Property::Key));
        let chosen = self.headers.of(&properties).map_err(Outcome::Refused)?;
        let own = [("id", Some(&*id)), ("type", message.name()), ("content-type", Some(message.content_type))];
        let all = own.into_iter().chain(chosen.iter().map(|(name, value)| (*name, Some(&**value))));
        let headers = all.fold(OwnedHeaders::new(), |headers, (key, value)| headers.insert(Header { key, value }));
        // Its timestamp is left to be the present, since retention goes by it and an event may have waited for longer.
        let payload = (!message.is_tombstone).then(|| message.body());
        let record = FutureRecord { key: key.as_deref(), payload, ..FutureRecord::to(&topic).headers(headers) };
        producer.send_result(record).map_err(|(error, _)| judge(&error, &topic))
    }
}

/// Kafka allows few characters in a name. Each other byte becomes `_` and its hex digits.
fn topic_name(text: &str) -> String {
    text.bytes().fold(String::with_capacity(text.len()), |mut name, byte| {
        match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'.' | b'_' | b'-' => name.push(byte.into()),
            _ => _ = write!(name, "_{byte:02X}"),
        }
        name
    })
}

async fn report(delivery: Result<DeliveryFuture, Outcome>) -> Outcome {
    match delivery {
        Ok(report) => match report.await {
            Ok(Ok(_)) => Outcome::Accepted,
            Ok(Err((error, message))) => judge(&error, rdkafka::Message::topic(&message)),
            Err(dropped) => Outcome::Failed(Fault::of(dropped)),
        },
        Err(outcome) => outcome,
    }
}

fn judge(error: &KafkaError, topic: &str) -> Outcome {
    match error.rdkafka_error_code() {
        Some(Code::MessageSizeTooLarge) => {
            Outcome::Refused("too large for message.max.bytes, of the producer or the topic".into())
        }
        Some(Code::UnknownTopic | Code::UnknownTopicOrPartition) => Outcome::Refused(format!("{NO_TOPIC} {topic}")),
        Some(Code::InvalidTopic | Code::InvalidRecord | Code::InvalidTimestamp | Code::InvalidArgument) => {
            Outcome::Refused(format!("topic {topic}: {error}"))
        }
        Some(Code::UnsupportedForMessageFormat | Code::UnsupportedCompressionType) => Outcome::Failed(Fault::of(
            format_args!("topic {topic}: {error}; set compression.type to none in the option properties"),
        )),
        _ => Outcome::Failed(Fault::of(format_args!("topic {topic}: {error}"))),
    }
}

impl Connection for Sink {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        let Some(producer) = &self.producer else { return pending().boxed() };
        let mut deliveries = Vec::with_capacity(messages.len());
        for message in &messages {
            deliveries.push(self.produce(producer, message));
            if matches!(deliveries.last(), Some(Err(Outcome::Failed(_)))) {
                break;
            }
        }
        let confirms = async move {
            let mut receipt = Receipt::default();
            for (message, delivery) in messages.iter().zip(deliveries) {
                let outcome = match report(delivery).await {
                    // The broker refuses a whole batch for one record's fault.
                    Outcome::Refused(cause) if !cause.starts_with(NO_TOPIC) => {
                        report(self.produce(producer, message)).await
                    }
                    other => other,
                };
                if !receipt.push(outcome) {
                    break;
                }
            }
            receipt
        };
        ready(confirms.boxed()).boxed()
    }

    fn size_limit(&self) -> Option<usize> {
        self.size_limit
    }

    fn news(&self) -> BoxFuture<'_, News> {
        self.reports.all_down.notified().map(|()| News::Lost(self.reports.fault("lost every broker"))).boxed()
    }
}

impl Drop for Sink {
    // What is unsent must not follow its successors, and ending a producer waits for its threads.
    fn drop(&mut self) {
        let producer = self.producer.take();
        std::thread::spawn(move || drop(producer));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Host;

    fn compression(host: &str, options: serde_json::Value) -> String {
        let hosts = vec![Host { name: host.into(), port: 9093 }];
        let server =
            Server { user: None, hosts, rest: String::new(), path: None, tls: true, ca_file: None, identity: None };
        let options = serde_json::from_value(options).unwrap();
        let kafka = Kafka { name: "e".into(), server, topic: Template::parse("t"), options };
        kafka.config(&Secrets::default()).get("compression.type").unwrap().into()
    }

    #[test]
    fn event_hubs_gets_no_compression_unless_it_is_asked_for() {
        assert_eq!(compression("kafka.invalid", json!({})), "lz4");
        assert_eq!(compression("shop.servicebus.invalid", json!({})), "none");
        assert_eq!(
            compression("shop.servicebus.invalid", json!({"properties": {"compression.codec": "gzip"}})),
            "gzip"
        );
    }
}
