//! Messages, and reading a receipt for them as one for their events.

use std::borrow::Cow;
use std::sync::Arc;

use ring::digest;

use super::address::{Property, Template};
use super::{Fault, Outcome, Receipt};
use crate::format::DataAs;
use crate::format::debezium::Record;
use crate::model::{EntityId, Event, Outgoing, Part, Sequence, json_text};

#[derive(Clone, Debug)]
pub enum Bundling {
    Never,
    /// Up to `bundle_size` events that agree in these properties.
    Sharing(Vec<Property>),
    /// Always, in Event Grid's schema and within its size limit.
    EventGrid {
        data_as: DataAs,
        topic: Option<Template>,
    },
}

/// One event, a bundle of them, or one of an event's Debezium records.
#[derive(Debug)]
pub struct Message {
    /// The first event. A bundle's others agree with it in what the endpoint routes by.
    pub event: Arc<Event>,
    /// Its lane, within which control numbers rise. `None` for a retry, a resend or a replay.
    pub lane: Option<EntityId>,
    pub entity_id: EntityId,
    pub content_type: &'static str,
    pub(super) sequence: Sequence,
    pub(super) goes_alone: bool,
    pub(super) others: Vec<Arc<Event>>,
    /// `None` if the event's own is sent.
    pub(super) body: Option<Vec<u8>>,
    /// Its place among its event's records, and that record without its value.
    pub(super) record: Option<(u8, Record)>,
    #[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "only Kafka can send no value"))]
    pub(super) is_tombstone: bool,
}

impl Message {
    pub(super) fn of(
        Outgoing { event, entity_id, is_retry, goes_alone, sequence, .. }: &Outgoing,
        content_type: &'static str,
    ) -> Self {
        Self {
            event: event.clone(),
            lane: (!is_retry).then_some(*entity_id),
            entity_id: *entity_id,
            content_type,
            sequence: *sequence,
            goes_alone: *goes_alone,
            others: Vec::new(),
            body: None,
            record: None,
            is_tombstone: false,
        }
    }

    /// One line of JSON, or a tombstone's `null.value`.
    pub fn body(&self) -> &[u8] {
        self.body.as_deref().unwrap_or(&self.event.body)
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        std::iter::once(&self.event).chain(&self.others).map(Arc::as_ref)
    }

    /// The control number. Two bundles share an id only if they hold the same events.
    pub fn id(&self) -> String {
        self.id_from(itoa::Buffer::new().format(self.event.number.0).into())
    }

    /// Its id, given that of its first event.
    pub fn id_from(&self, first: String) -> String {
        if let Some((place @ 1.., _)) = self.record {
            return format!("{first}-{place}");
        } else if self.others.is_empty() {
            return first;
        }
        let mut numbers = digest::Context::new(&digest::SHA256);
        self.others.iter().for_each(|event| numbers.update(&event.number.0.to_be_bytes()));
        format!("{first}-{}", hex::encode(&numbers.finish().as_ref()[..8]))
    }

    /// The name that all of its events have, if they have one.
    pub fn name(&self) -> Option<&str> {
        self.others.iter().all(|other| other.name == self.event.name).then_some(&self.event.name)
    }

    /// The one that all of its events have, if they have one.
    pub fn correlation_id(&self) -> Option<Cow<'_, str>> {
        let own = self.event.json(Part::CorrelationId)?;
        json_text(own).filter(|_| self.others.iter().all(|other| other.json(Part::CorrelationId) == Some(own)))
    }

    pub fn too_large(&self, limit: usize, whose: &str) -> Option<String> {
        too_large(self.body().len(), limit, whose)
    }
}

pub(super) fn too_large(bytes: usize, limit: usize, whose: &str) -> Option<String> {
    (bytes > limit).then(|| format!("too large: {bytes} bytes, and {whose} is {limit}"))
}

/// The messages of one `send`.
#[derive(Default)]
pub struct Packed {
    pub messages: Vec<Message>,
    /// In the order of the events: the next messages, or why the next event is in none.
    pub(super) plan: Vec<Result<Step, String>>,
    pub(super) mode: SendMode,
    /// Its batch had more events.
    pub(super) is_cut: bool,
}

/// Events that share their fate, and how many messages carry them.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) events: usize,
    pub(super) messages: usize,
}

impl Step {
    /// That of the first of its messages that was not accepted. `None` if any has none.
    fn outcome(self, outcomes: &mut impl Iterator<Item = Outcome>) -> Option<Outcome> {
        (0..self.messages).try_fold(Outcome::Accepted, |so_far, _| {
            outcomes.next().map(|next| if matches!(so_far, Outcome::Accepted) { next } else { so_far })
        })
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct SendMode {
    pub(super) is_strict: bool,
    pub(super) by_transaction: bool,
}

impl Packed {
    /// The receipt for its events.
    pub fn unpack(self, mut messages: Receipt) -> Receipt {
        let (mut outcomes, mut events) = (messages.outcomes(), Receipt::default());
        for step in self.plan {
            match step.map(|step| (step.events, step.outcome(&mut outcomes))) {
                Err(cause) => _ = events.push(Outcome::Refused(cause)),
                Ok((_, None)) => {
                    events.fault = Some(Fault("the endpoint left a message unconfirmed".into()));
                    break;
                }
                Ok((count, Some(Outcome::Accepted))) => events.settled += count,
                // Retried side by side, its events could overtake each other.
                Ok((2.., Some(Outcome::Refused(_)))) if self.mode.is_strict => events.is_cut = true,
                // Were each of its lanes to try again alone, the transaction would fall apart.
                Ok((_, Some(Outcome::Full(cause)))) if self.mode.by_transaction => {
                    events.fault = Some(Fault(cause));
                    break;
                }
                Ok((count, Some(outcome))) => (0..count).for_each(|_| _ = events.push(outcome.clone())),
            }
        }
        let fault = messages.fault.or(events.fault);
        let is_cut = fault.is_none() && (events.is_cut || self.is_cut);
        Receipt { fault, is_doubtful: messages.is_doubtful, is_cut, ..events }
    }
}
