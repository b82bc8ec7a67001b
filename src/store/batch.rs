//! Stored events: alone in the error log and in history, and in batches of one lane's in the backlog.
//!
//! A batch has an event to a line, in order. PostgreSQL compresses it, so SQL can list it too.
//!
//! | format | a line |
//! |---|---|
//! | 1 | the body |
//! | 2 | `[number,"event",legal_entity,former_legal_entity]`, a tab, and the body |

use std::sync::Arc;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::model::{ControlNumber, Event, Kind, LaneId, Micros, Part, json_text, write_json_string};

pub const FORMAT: u8 = 2;
/// Several times lz4's window, and small enough to read back for a few events.
const MOST_BYTES: usize = 256 * 1024;

/// One lane's events on their way to the backlog, in order, which will share a row there.
#[derive(Debug)]
pub struct BacklogBatch {
    pub lane: LaneId,
    pub events: Vec<Arc<Event>>,
    /// Of the bodies.
    pub bytes: usize,
}

/// A row of the backlog.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Batch {
    #[serde(flatten)]
    pub lane: LaneId,
    pub first_number: ControlNumber,
    pub last_number: ControlNumber,
    pub events: usize,
    pub oldest_at: Micros,
    pub format: u8,
    #[serde(skip)]
    pub payload: Vec<u8>,
}

/// An event of the backlog.
#[derive(Debug)]
pub struct Stored {
    pub event: Arc<Event>,
    /// How many events follow it in its batch.
    pub followers: u32,
}

impl BacklogBatch {
    pub fn split(lane: LaneId, events: impl IntoIterator<Item = Arc<Event>>) -> Vec<Self> {
        let mut batches: Vec<Self> = Vec::new();
        for event in events {
            match batches.last_mut() {
                Some(batch) if batch.bytes + event.body.len() < MOST_BYTES => {
                    batch.bytes += event.body.len();
                    batch.events.push(event);
                }
                _ => batches.push(Self { lane, bytes: event.body.len(), events: vec![event] }),
            }
        }
        batches
    }

    pub fn encode(self) -> Batch {
        let [Some(first), Some(last)] = [self.events.first(), self.events.last()] else { return Batch::default() };
        Batch {
            lane: self.lane,
            first_number: first.number,
            last_number: last.number,
            events: self.events.len(),
            oldest_at: first.committed_at,
            format: FORMAT,
            payload: pack(&self.events),
        }
    }
}

pub fn pack(events: &[Arc<Event>]) -> Vec<u8> {
    const USUAL_HEAD_BYTES: usize = 96;
    let mut payload = Vec::with_capacity(events.iter().map(|event| event.body.len() + USUAL_HEAD_BYTES).sum());
    for event in events {
        payload.push(b'[');
        payload.extend_from_slice(itoa::Buffer::new().format(event.number.0).as_bytes());
        for text in [Some(&*event.name), event.legal_entity.as_deref(), event.former_legal_entity.as_deref()] {
            payload.push(b',');
            match text {
                Some(text) => write_json_string(&mut payload, text),
                None => payload.extend_from_slice(b"null"),
            }
        }
        payload.extend_from_slice(b"]\t");
        payload.extend_from_slice(&event.body);
        payload.push(b'\n');
    }
    payload.pop();
    payload
}

/// How to read a stored payload.
#[derive(Debug, Default, Deserialize)]
pub struct Encoding {
    /// Of a batch. `None` for a single event.
    pub format: Option<u8>,
    /// Of a single event.
    pub former_legal_entity: Option<Box<str>>,
    /// Where what was stored without a former legal entity shows it.
    pub legal_entity_column: Option<String>,
}

impl Encoding {
    /// The payload's events numbered above `after`.
    pub fn unpack<'a>(
        &'a self,
        payload: &'a [u8],
        after: ControlNumber,
    ) -> impl Iterator<Item = serde_json::Result<Stored>> + 'a {
        let ends = memchr::memchr_iter(b'\n', payload).filter(|_| self.format.is_some()).chain([payload.len()]);
        let lines: Vec<_> = ends.scan(0, |start, end| Some(&payload[std::mem::replace(start, end + 1)..end])).collect();
        let done = lines.partition_point(|line| self.event(line).is_ok_and(|event| event.number <= after));
        (lines.into_iter().rev().enumerate().rev().skip(done))
            .map(|(followers, line)| Ok(Stored { event: Arc::new(self.event(line)?), followers: followers as u32 }))
    }

    fn event(&self, line: &[u8]) -> serde_json::Result<Event> {
        match self.format {
            None | Some(1) => {
                let event = Event::parse(line)?;
                let former_legal_entity = self.former_legal_entity.clone().or_else(|| self.shown_before(&event));
                Ok(Event { former_legal_entity, ..event })
            }
            Some(2) => {
                let tab = memchr::memchr(b'\t', line).ok_or_else(|| Error::custom("a line has no head"))?;
                let (IgnoredAny, IgnoredAny, IgnoredAny, former_legal_entity) = serde_json::from_slice(&line[..tab])?;
                Ok(Event { former_legal_entity, ..Event::parse(&line[tab + 1..])? })
            }
            Some(newer) => Err(Error::custom(format_args!("a batch is in format {newer}; upgrade rowcast"))),
        }
    }

    fn shown_before(&self, event: &Event) -> Option<Box<str>> {
        let column = self.legal_entity_column.as_ref().filter(|_| event.kind == Kind::Updated)?;
        Some(json_text(event.fields(Part::Before).get(column)?.get()).unwrap_or_default().into())
    }
}

/// The batches' events numbered above `after`, stopping once they fill `most_bytes`.
pub fn unpack<'a>(
    batches: impl IntoIterator<Item = (&'a Encoding, &'a [u8])>,
    after: ControlNumber,
    most_bytes: usize,
) -> serde_json::Result<Vec<Stored>> {
    let mut bytes = 0;
    let fits = |stored: &serde_json::Result<Stored>| {
        let size = stored.as_ref().map_or(0, |stored| stored.event.body.len());
        let before = bytes;
        bytes += size;
        before < most_bytes.max(1)
    };
    batches.into_iter().flat_map(|(encoding, payload)| encoding.unpack(payload, after)).take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::tests::event;

    fn events(encoding: &Encoding, payload: &[u8], after: i64) -> Vec<Arc<Event>> {
        encoding.unpack(payload, ControlNumber(after)).map(|stored| stored.unwrap().event).collect()
    }

    #[test]
    fn format_1_takes_the_former_legal_entity_from_the_old_row() {
        let update = |before| event(json!({"event": "s.t.updated", "before": {"company": before}})).body;
        let encoding = Encoding { format: Some(1), legal_entity_column: Some("company".into()), ..Encoding::default() };
        let read = events(&encoding, &[update(Some("usmf")), update(None)].join(&b'\n'), 0);
        let formers: Vec<_> = read.iter().map(|event| event.former_legal_entity.as_deref()).collect();
        assert_eq!(formers, [Some("usmf"), Some("")]);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_batch_gives_back_the_events_after_any_number(
            owners in prop::collection::vec(prop::array::uniform2(prop::option::of("[a\t\n\"\\]é]{0,3}")), 1..8),
            after in 0..8usize,
        ) {
            let packed: Vec<_> = (1..).zip(owners).map(|(number, [owner, former])| {
                let event = event(json!({"control_number": number, "legal_entity": owner}));
                Arc::new(Event { former_legal_entity: former.map(Into::into), ..event })
            }).collect();
            let encoding = Encoding { format: Some(FORMAT), ..Encoding::default() };
            prop_assert_eq!(events(&encoding, &pack(&packed), after as i64), &packed[after.min(packed.len())..]);
        }
    }
}
