//! Where an AMQP message goes, and the properties that it carries.

use std::collections::BTreeMap;

use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{BasicProperties, ExchangeKind};
use serde::Deserialize;
use serde_json::Value;

use super::{Binding, short};
use crate::endpoint::address::{Headers, Properties, Property, Template};
use crate::endpoint::{Fault, Message, Secrets};
use crate::model::{Destination, OnUnroutable, Part, SECOND};

const PERSISTENT: u8 = 2;
const TOPIC: &str = "{topic}";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    exchange: Option<String>,
    exchange_type: Option<String>,
    queue: Option<String>,
    routing_key: Option<String>,
    message_id: Option<String>,
    headers: Headers,
    static_headers: BTreeMap<String, Value>,
    content_type: Option<String>,
    priority: Option<u8>,
    expiration: Option<u64>,
}

pub struct Envelope {
    exchange: ShortString,
    /// It has `{topic}` in its name.
    has_many_exchanges: bool,
    pub queue: Option<ShortString>,
    pub binding: Binding,
    pub mandatory: bool,
    routing_key: Template,
    message_id: Option<Template>,
    headers: Headers,
    static_headers: Vec<(ShortString, Value)>,
    /// Those that are the same for every message.
    properties: BasicProperties,
}

pub struct Address {
    pub exchange: ShortString,
    pub routing_key: ShortString,
    pub properties: BasicProperties,
}

impl Envelope {
    pub fn new(destination: &Destination) -> Result<Self, Fault> {
        let options: Options = crate::endpoint::options(destination)?;
        let (exchange, routing_key) = match destination {
            // Debezium Server's.
            _ if destination.is_debezium() => (TOPIC.into(), ""),
            _ if destination.bundles_transactions() => (format!("rowcast.{}", destination.name), "transaction"),
            _ => (format!("rowcast.{}", destination.name), "{event}.{legal_entity}"),
        };
        let (exchange, routing_key) =
            (options.exchange.unwrap_or(exchange), options.routing_key.unwrap_or(routing_key.into()));
        let binding = match options.exchange_type.as_deref() {
            Some("direct") => Binding { kind: ExchangeKind::Direct, key: short(routing_key.clone())? },
            Some("fanout") => Binding { kind: ExchangeKind::Fanout, ..Binding::default() },
            Some("headers") => Binding { kind: ExchangeKind::Headers, ..Binding::default() },
            _ => Binding::default(),
        };
        let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        if let Some(content_type) = options.content_type {
            properties = properties.with_content_type(short(content_type)?);
        }
        if let Some(priority) = options.priority {
            properties = properties.with_priority(priority);
        }
        if let Some(milliseconds) = options.expiration {
            properties = properties.with_expiration(milliseconds.to_string().into());
        }
        let static_headers = options.static_headers.into_iter().map(|(name, value)| Ok((short(name)?, value)));
        Ok(Self {
            has_many_exchanges: destination.is_debezium() && exchange.contains(TOPIC),
            exchange: short(exchange)?,
            queue: options.queue.map(short).transpose()?,
            binding,
            mandatory: destination.on_unroutable == OnUnroutable::Log,
            routing_key: Template::parse(&routing_key),
            message_id: options.message_id.map(|text| Template::parse(&text).within(&destination.installation)),
            headers: options.headers,
            static_headers: static_headers.collect::<Result<_, Fault>>()?,
            properties,
        })
    }

    pub fn only_exchange(&self) -> Option<&ShortString> {
        (!self.has_many_exchanges).then_some(&self.exchange)
    }

    /// Those of an event that it routes by.
    pub fn properties(&self) -> impl Iterator<Item = &Property> {
        self.routing_key.properties().chain(self.headers.properties())
    }

    pub fn static_headers(&self, secrets: &Secrets) -> FieldTable {
        let mut table = FieldTable::default();
        for (name, value) in &self.static_headers {
            let typed = match value {
                Value::Bool(flag) => AMQPValue::Boolean(*flag),
                Value::Number(number) if let Some(whole) = number.as_i64() => AMQPValue::LongLongInt(whole),
                Value::Number(number) => AMQPValue::Double(number.as_f64().unwrap_or_default()),
                text => AMQPValue::LongString(secrets.fill(text.as_str().unwrap_or_default()).into()),
            };
            table.insert(name.clone(), typed);
        }
        table
    }

    /// Or why the broker could never take the message.
    pub fn address(&self, message: &Message, mut headers: FieldTable) -> Result<Address, String> {
        let short = |what: &str, text: String| {
            let length = text.len();
            ShortString::try_new(text).map_err(|_| format!("the {what} has {length} bytes, and AMQP allows 255"))
        };
        let values = Properties::of_message(message);
        let exchange = match values.get(&Property::Topic).filter(|_| self.has_many_exchanges) {
            Some(topic) => short("exchange", self.exchange.as_str().replace(TOPIC, &topic))?,
            None => self.exchange.clone(),
        };
        let id = self.message_id.as_ref().map_or_else(|| message.id(), |it| message.id_from(it.fill(&values)));
        let source = message.event.text(Part::Source).unwrap_or_default();
        let mut properties = (self.properties.clone())
            .with_app_id(source[..source.floor_char_boundary(u8::MAX.into())].into())
            .with_message_id(short("message_id", id)?)
            .with_timestamp((message.event.committed_at / SECOND).max(0) as u64);
        if properties.content_type().is_none() {
            properties = properties.with_content_type(message.content_type.into());
        }
        if let Some(name) = message.name() {
            properties = properties.with_type(short("event's name", name.into())?);
        }
        if let Some(id) = message.correlation_id().and_then(|id| ShortString::try_new(id).ok()) {
            properties = properties.with_correlation_id(id);
        }
        for (name, value) in self.headers.of(&values)? {
            headers.insert(short("header's name", name.into())?, AMQPValue::LongString(value.as_bytes().into()));
        }
        if !headers.inner().is_empty() {
            properties = properties.with_headers(headers);
        }
        Ok(Address { exchange, routing_key: short("routing key", self.routing_key.fill(&values))?, properties })
    }
}
