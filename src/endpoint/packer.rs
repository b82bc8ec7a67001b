//! Packs events into messages, in the endpoint's format and in bundles.
//!
//! A bundle is a run of neighbours, so packing never changes the order. An event that is sent again goes alone,
//! so one that spoiled a bundle does not spoil the next. In strict order only a batch's first event or bundle is sent.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Deserialize;

use super::address::{Properties, Template};
use super::message::{SendMode, Step, too_large};
use super::{Bundling, Fault, Message, Packed, Profile};
use crate::format::debezium::{self, Debezium};
use crate::format::{Body, Format, GridLabel, Layouts};
use crate::model::{Destination, Event, Installation, Micros, Order, Outgoing};

/// Within what Event Grid, Kafka and most web servers take by default.
pub const BUNDLE_BYTES: usize = 1_000_000;
/// Room for the headers and properties, which count towards a broker's limit.
const ENVELOPE_BYTES: usize = 8192;
/// The scheduler bounds the bytes of events, and a record with its schema is several times as large.
const IN_FLIGHT_WITH_SCHEMAS: usize = 1536;
/// A whole dispatch, which is well within Event Grid's 5,000.
const EVENT_GRID_BATCH: usize = 1024;

/// Event Grid refuses a whole batch for one wrong name.
fn domain_topic(template: &Template, event: &Event) -> Result<String, String> {
    let name = template.fill(&Properties::of(event)).replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    match name.len() {
        3..=50 => Ok(name),
        length => Err(format!("the option topic gives a name of {length} characters, and Event Grid takes 3 to 50")),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    format: Option<String>,
    body: Option<String>,
    debezium: debezium::Options,
    prefix: Option<String>,
    max_bytes: Option<usize>,
}

pub struct Packer {
    format: Format,
    /// In the format's place, with what a tombstone has for a body.
    debezium: Option<(Debezium, String)>,
    prefix: Option<String>,
    max_bytes: Option<usize>,
    profile: Profile,
    installation: Installation,
    /// `None` if messages are single events and not arrays.
    bundle_size: Option<usize>,
    bundle_bytes: usize,
    mode: SendMode,
}

impl Packer {
    pub fn new(destination: &Destination, mut profile: Profile) -> Result<Self, Fault> {
        let Options { format, body, debezium, prefix, mut max_bytes } = super::options(destination)?;
        let installation = destination.installation.clone();
        let format = match (format.as_deref(), body) {
            (_, Some(body)) => Format::Template(Body::parse(&body, installation.clone()).map_err(Fault::of)?),
            (Some("cloudevents"), _) => Format::CloudEvents,
            (Some("dynamics"), _) => Format::Dynamics,
            _ => Format::Rowcast,
        };
        if destination.is_debezium() && debezium.schemas {
            profile.in_flight = profile.in_flight.min(IN_FLIGHT_WITH_SCHEMAS);
        }
        let debezium = destination.is_debezium().then(|| as_debezium(debezium, destination.scheme())).transpose()?;
        let mode = SendMode {
            is_strict: destination.order == Order::Strict,
            by_transaction: destination.bundles_transactions(),
        };
        let bundle_size = match profile.bundling {
            _ if debezium.is_some() => None,
            Bundling::Never => None,
            Bundling::Sharing(_) if mode.by_transaction => Some(BUNDLE_BYTES),
            Bundling::Sharing(_) => Some(destination.bundle_size).filter(|&size| size > 1),
            Bundling::EventGrid { .. } => {
                max_bytes.get_or_insert(BUNDLE_BYTES);
                Some(EVENT_GRID_BATCH)
            }
        };
        let bundle_bytes = max_bytes.unwrap_or(BUNDLE_BYTES).min(BUNDLE_BYTES);
        Ok(Self { format, debezium, prefix, max_bytes, profile, installation, bundle_size, bundle_bytes, mode })
    }

    #[must_use]
    pub fn within(self, size_limit: Option<usize>) -> Self {
        let room = size_limit.unwrap_or(usize::MAX).saturating_sub(ENVELOPE_BYTES);
        Self { bundle_bytes: self.bundle_bytes.min(room), ..self }
    }

    pub fn most_events_in_flight(&self) -> usize {
        let messages = if self.mode.is_strict { 1 } else { self.profile.in_flight };
        messages.saturating_mul(self.bundle_size.unwrap_or(1))
    }

    pub fn pack(&mut self, batch: Vec<Outgoing>, layouts: &Arc<Layouts>) -> Vec<Packed> {
        let (mode, now) = (self.mode, jiff::Timestamp::now().as_microsecond());
        let empty = || Packed { mode, ..Packed::default() };
        let (mut sends, mut packed) = (Vec::new(), empty());
        packed.messages.reserve(self.profile.per_send.min(batch.len() / self.bundle_size.unwrap_or(1)));
        let (mut shared, mut messages) = (Vec::new(), Vec::new());
        for outgoing in batch {
            messages.clear();
            let outcome = self.add_messages(outgoing, layouts, now, &mut messages);
            if let (Some(bundle), Some(Ok(step)), Ok(()), [message]) =
                (packed.messages.last_mut(), packed.plan.last_mut(), &outcome, &messages[..])
                && self.has_room(bundle, message)
                && self
                    .shared_values(&message.event)
                    .eq(shared.iter().map(|value: &Option<String>| value.as_deref().map(Cow::from)))
            {
                let array = bundle.body.get_or_insert_default();
                array.pop();
                array.push(b',');
                array.extend_from_slice(&message.body()[1..]);
                bundle.others.push(message.event.clone());
                step.events += 1;
                continue;
            }
            if mode.is_strict && !packed.plan.is_empty() {
                packed.is_cut = true;
                break;
            }
            if let Err(cause) = outcome {
                packed.plan.push(Err(cause));
                continue;
            }
            if !packed.messages.is_empty() && packed.messages.len() + messages.len() > self.profile.per_send {
                sends.push(std::mem::replace(&mut packed, empty()));
            }
            if let (Some(_), [message]) = (self.bundle_size, &messages[..]) {
                shared = self.shared_values(&message.event).map(|value| value.map(Cow::into_owned)).collect();
            }
            packed.plan.push(Ok(Step { events: 1, messages: messages.len() }));
            packed.messages.append(&mut messages);
        }
        sends.push(packed);
        sends
    }

    /// Those of one event, or why it cannot be sent.
    fn add_messages(
        &mut self,
        mut outgoing: Outgoing,
        layouts: &Arc<Layouts>,
        now: Micros,
        out: &mut Vec<Message>,
    ) -> Result<(), String> {
        if let Some(cause) = outgoing.withheld {
            return Err(cause.into());
        }
        let unreadable = |error| format!("cannot be put in the endpoint's format: {error}");
        if let Some(prefix) = &self.prefix {
            outgoing.event = Arc::new(outgoing.event.prefixed(prefix));
        }
        let content_type = self.format.content_type(self.bundle_size.is_some());
        let message = || Message::of(&outgoing, content_type);
        if let Some((debezium, tombstone_body)) = &mut self.debezium {
            let mut records = Vec::new();
            debezium.write(&outgoing.event, outgoing.entity_id, layouts, now, &mut records).map_err(unreadable)?;
            out.extend(records.into_iter().zip(0..).map(|(mut record, place)| {
                let is_tombstone = record.value.is_none();
                let body = record.value.take().or_else(|| Some(tombstone_body.as_bytes().into()));
                Message { body, record: Some((place, record)), is_tombstone, ..message() }
            }));
        } else {
            let label = self.grid_label(&outgoing.event)?;
            let body = self.body(&outgoing, label, layouts).map_err(|error| unreadable(error.to_string()))?;
            out.push(Message { body, ..message() });
        }
        let excess = |limit| out.iter().find_map(|it| too_large(it.body().len(), limit, "the endpoint's max_bytes"));
        self.max_bytes.and_then(excess).map_or(Ok(()), Err)
    }

    fn grid_label(&self, event: &Event) -> Result<Option<GridLabel>, String> {
        let Bundling::EventGrid { data_as, topic } = &self.profile.bundling else { return Ok(None) };
        let topic = topic.as_ref().map(|topic| domain_topic(topic, event)).transpose()?;
        Ok(Some(GridLabel { id: self.installation.qualify(event.number.0), topic, data_as: *data_as }))
    }

    /// `None` if it is the event's own.
    fn body(
        &self,
        Outgoing { event, entity_id, .. }: &Outgoing,
        label: Option<GridLabel>,
        layouts: &Layouts,
    ) -> serde_json::Result<Option<Vec<u8>>> {
        let is_array = self.bundle_size.is_some();
        if !is_array && matches!(self.format, Format::Rowcast) {
            return Ok(None);
        }
        let (mut body, layout) = (Vec::with_capacity(event.body.len() + 2), layouts.of(*entity_id, event));
        body.extend(is_array.then_some(b'['));
        match &label {
            Some(label) => self.format.write_for_event_grid(event, layout, label, &mut body)?,
            None => self.format.write(event, layout, &mut body)?,
        }
        body.extend(is_array.then_some(b']'));
        Ok(Some(body))
    }

    fn has_room(&self, bundle: &Message, next: &Message) -> bool {
        self.bundle_size.is_some_and(|size| bundle.others.len() + 1 < size)
            && !(bundle.goes_alone || next.goes_alone)
            && (!self.mode.by_transaction || bundle.event.transaction() == next.event.transaction())
            && bundle.body().len() + next.body().len() - 1 <= self.bundle_bytes
    }

    /// What the events of a bundle must agree in.
    fn shared_values<'a>(&'a self, event: &'a Event) -> impl Iterator<Item = Option<Cow<'a, str>>> {
        let shared = if let Bundling::Sharing(shared) = &self.profile.bundling { &shared[..] } else { &[] };
        let properties = Properties::of(event);
        shared.iter().map(move |property| properties.get(property))
    }
}

/// Debezium Server sends tombstones to RabbitMQ with this text for a body, and none to a web server.
fn as_debezium(mut options: debezium::Options, scheme: &str) -> Result<(Debezium, String), Fault> {
    let is_rabbitmq = matches!(scheme, "amqp" | "amqps") || scheme.starts_with("rabbitmq-stream");
    let body = options.tombstone_body.take().unwrap_or_else(|| if is_rabbitmq { "default" } else { "null" }.into());
    Ok((Debezium::new(options, is_rabbitmq || scheme.starts_with("kafka")).map_err(Fault)?, body))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::endpoint::{Outcome, Property};
    use crate::model::{EntityId, Sequence};

    proptest! {
        #![proptest_config(crate::seeded(256))]

        /// Each event is a kind, a size and whether it is a retry.
        #[test]
        fn packing_keeps_order_and_limits_and_receipts_find_their_events(
            events in prop::collection::vec((0..2, prop::sample::select(vec![0, 10, 400, 900]), prop::bool::weighted(0.1)), 1..40),
            size in 2..6usize, per_send in 1..5usize, refused_id in 0..40i64,
        ) {
            let profile = Profile { per_send, bundling: Bundling::Sharing(vec![Property::Event]), ..Profile::default() };
            let outgoing = events.iter().enumerate().map(|(number, &(kind, bytes, is_retry))| {
                let fields = json!({"control_number": number, "event": format!("s.t.e{kind}"), "data": "x".repeat(bytes)});
                Outgoing { event: Arc::new(crate::model::tests::event(fields)), entity_id: EntityId(1), is_retry, goes_alone: is_retry, sequence: Sequence::default(), withheld: None }
            });
            let (mut first, mut sent) = (0, Vec::new());
            let installation = Installation::default();
            let mut packer = Packer { format: Format::Rowcast, debezium: None, prefix: None, max_bytes: Some(800), profile, installation, bundle_size: Some(size), bundle_bytes: 800, mode: SendMode::default() };
            for packed in packer.pack(outgoing.collect(), &Arc::default()) {
                prop_assert!(packed.messages.len() <= per_send);
                let mut spoiled = Vec::new();
                let receipt = packed.messages.iter().map(|message| {
                    let bodies: Vec<Value> = serde_json::from_slice(message.body()).unwrap();
                    let numbers: Vec<_> = bodies.iter().map(|body| body["control_number"].as_i64().unwrap()).collect();
                    assert!(numbers.len() <= size && message.body().len() <= 800 && message.name().is_some());
                    assert!(numbers.len() == 1 || numbers.iter().all(|&number| !events[number as usize].2));
                    sent.extend(numbers.clone());
                    if !numbers.contains(&refused_id) {
                        return Outcome::Accepted;
                    }
                    spoiled = numbers;
                    Outcome::Refused(String::new())
                }).collect();
                let receipt = packed.unpack(receipt);
                let range = first..first + receipt.settled;
                let expected = range.clone().filter(|&number| events[number].1 == 900 || spoiled.contains(&(number as i64)));
                prop_assert!(receipt.unaccepted.iter().map(|(index, _)| first + index).eq(expected));
                first = range.end;
            }
            prop_assert_eq!(first, events.len());
            prop_assert!(sent.into_iter().eq((0..first as i64).filter(|&number| events[number as usize].1 < 900)));
        }
    }
}
