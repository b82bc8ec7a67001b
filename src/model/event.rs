//! An event: a typed head, and a body that is rendered once and shared between endpoints.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{ControlNumber, KeyHash, Micros};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Created,
    Updated,
    Deleted,
    Truncated,
    Altered,
    Read,
    Backfilled,
    Business,
}

impl Kind {
    pub const OF_TABLES: [Self; 7] =
        [Self::Created, Self::Updated, Self::Deleted, Self::Truncated, Self::Altered, Self::Read, Self::Backfilled];

    /// The last word of its events' names. A business event has one of its own.
    pub fn word(self) -> &'static str {
        ["created", "updated", "deleted", "truncated", "altered", "read", "backfilled", ""][self as usize]
    }

    /// No business event may end like a table's.
    pub fn of(word: &str) -> Self {
        Self::OF_TABLES.into_iter().find(|kind| kind.word() == word).unwrap_or(Self::Business)
    }

    /// Such an event concerns every legal entity, and no filter applies to it.
    pub fn is_of_the_table(self) -> bool {
        matches!(self, Self::Truncated | Self::Altered)
    }

    pub fn shows_a_row(self) -> bool {
        matches!(self, Self::Created | Self::Updated | Self::Deleted | Self::Read)
    }
}

/// A field of the body whose place the head knows.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    Name,
    Source,
    Time,
    Transaction,
    Lsn,
    CorrelationId,
    Key,
    OldKey,
    Data,
    Before,
    Changed,
    Unavailable,
    Masked,
    /// Always the last field.
    Subscriptions,
}

/// An event's place among those that its transaction gives one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Index {
    /// From 1.
    pub position: u64,
    pub is_last: bool,
}

const INDEX_OPENING: &str = r#","index":"#;
const LAST_ENDING: &str = r#","last":true}"#;

/// Writes what follows a transaction's `id` and `lsn`.
pub fn end_transaction(out: &mut Vec<u8>, index: Option<Index>) {
    if let Some(index) = index {
        out.extend_from_slice(INDEX_OPENING.as_bytes());
        out.extend_from_slice(itoa::Buffer::new().format(index.position).as_bytes());
    }
    out.extend_from_slice(if index.is_some_and(|index| index.is_last) { LAST_ENDING } else { "}" }.as_bytes());
}

/// Where each part's value is. An absent one is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts([(u32, u32); Part::Subscriptions as usize + 1]);

impl Parts {
    /// A body must fit one PostgreSQL value, so its offsets fit 32 bits.
    pub fn set(&mut self, part: Part, place: Range<usize>) {
        self.0[part as usize] = (place.start as u32, place.end as u32);
    }

    fn get(&self, part: Part) -> Range<usize> {
        let (start, end) = self.0[part as usize];
        start as usize..end as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub number: ControlNumber,
    pub committed_at: Micros,
    pub kind: Kind,
    pub name: Arc<str>,
    pub category: Arc<str>,
    /// With its entity, names its layout: the fields, columns and types of its moment, which the schema keeps.
    pub version: u32,
    pub legal_entity: Option<Box<str>>,
    /// For an update of a company-specific row: whose it was, or empty if nobody's. The body may not show that.
    pub former_legal_entity: Option<Box<str>>,
    pub is_test: bool,
    /// The one subscription that it is for.
    pub subscription: Option<i64>,
    pub parts: Parts,
    /// The native format: one line of JSON.
    pub body: Box<[u8]>,
}

#[derive(Deserialize)]
struct Body<'a> {
    control_number: ControlNumber,
    #[serde(borrow)]
    event: &'a RawValue,
    version: Option<&'a str>,
    category: Arc<str>,
    legal_entity: Option<Box<str>>,
    #[serde(default)]
    test: bool,
    subscription: Option<i64>,
    time: &'a RawValue,
    source: Option<&'a RawValue>,
    transaction: Option<&'a RawValue>,
    lsn: Option<&'a RawValue>,
    correlation_id: Option<&'a RawValue>,
    key: Option<&'a RawValue>,
    old_key: Option<&'a RawValue>,
    data: Option<&'a RawValue>,
    before: Option<&'a RawValue>,
    changed: Option<&'a RawValue>,
    unavailable: Option<&'a RawValue>,
    masked: Option<&'a RawValue>,
    subscriptions: Option<&'a RawValue>,
}

impl Event {
    /// Gives a stored body its head again.
    pub fn parse(body: &[u8]) -> serde_json::Result<Self> {
        let read: Body<'_> = serde_json::from_slice(body)?;
        let mut parts = Parts::default();
        for (part, value) in [
            (Part::Name, Some(read.event)),
            (Part::Source, read.source),
            (Part::Time, Some(read.time)),
            (Part::Transaction, read.transaction),
            (Part::Lsn, read.lsn),
            (Part::CorrelationId, read.correlation_id),
            (Part::Key, read.key),
            (Part::OldKey, read.old_key),
            (Part::Data, read.data),
            (Part::Before, read.before),
            (Part::Changed, read.changed),
            (Part::Unavailable, read.unavailable),
            (Part::Masked, read.masked),
            (Part::Subscriptions, read.subscriptions),
        ] {
            if let Some(json) = value.map(RawValue::get) {
                let start = json.as_ptr().addr() - body.as_ptr().addr();
                parts.set(part, start..start + json.len());
            }
        }
        let name: Arc<str> = json_text(read.event.get()).unwrap_or_default().into();
        Ok(Self {
            number: read.control_number,
            committed_at: serde_json::from_str::<jiff::Timestamp>(read.time.get())?.as_microsecond(),
            kind: Kind::of(name.rsplit('.').next().unwrap_or_default()),
            name,
            category: read.category,
            version: read.version.and_then(|version| version.strip_prefix('v')?.parse().ok()).unwrap_or(0),
            legal_entity: read.legal_entity,
            former_legal_entity: None,
            is_test: read.test,
            subscription: read.subscription,
            parts,
            body: body.into(),
        })
    }

    /// The event's name without its last word.
    pub fn entity(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(entity, _)| entity)
    }

    pub fn word(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }

    /// Whether an endpoint that coalesces takes it among its table's changes.
    pub fn is_coalesced(&self) -> bool {
        self.kind != Kind::Business && !self.is_test
    }

    /// Roughly the memory that holding the event takes.
    pub fn weight(&self) -> usize {
        /// Its reference counts, its place in a queue, and the allocator's rounding.
        const KEEPING: usize = 96;
        self.body.len() + size_of::<Self>() + KEEPING
    }

    pub fn json(&self, part: Part) -> Option<&str> {
        std::str::from_utf8(self.body.get(self.parts.get(part))?).ok().filter(|json| !json.is_empty())
    }

    pub fn text(&self, part: Part) -> Option<Cow<'_, str>> {
        json_text(self.json(part)?)
    }

    /// A part that is an object, by its fields' names.
    pub fn fields(&self, part: Part) -> HashMap<String, &RawValue> {
        self.json(part).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// A business event's key as it was given, or a row's as compact JSON with its columns in alphabetical order.
    pub fn key(&self) -> Option<Cow<'_, str>> {
        key_text(self.json(Part::Key)?)
    }

    pub fn old_key(&self) -> Option<Cow<'_, str>> {
        key_text(self.json(Part::OldKey)?)
    }

    /// Of its key and its old key.
    pub fn key_hashes(&self) -> impl Iterator<Item = KeyHash> {
        self.key().into_iter().chain(self.old_key()).filter_map(|key| {
            let digest = ring::digest::digest(&ring::digest::SHA256, key.as_bytes());
            digest.as_ref().first_chunk().map(|bytes| KeyHash(i64::from_be_bytes(*bytes)))
        })
    }

    /// The same event with `prefix`, which needs no escaping, before its name.
    #[must_use]
    pub fn prefixed(&self, prefix: &str) -> Self {
        let at = (self.parts.get(Part::Name).start + 1).min(self.body.len());
        Self { name: format!("{prefix}{}", self.name).into(), ..self.spliced(at..at, prefix.as_bytes()) }
    }

    /// Tells its transaction from any other.
    pub fn transaction(&self) -> &str {
        let json = self.json(Part::Transaction).unwrap_or_default();
        json.split_once(INDEX_OPENING).map_or(json.trim_end_matches('}'), |(identity, _)| identity)
    }

    pub fn has_index(&self) -> bool {
        self.json(Part::Transaction).is_some_and(|json| json.contains(INDEX_OPENING))
    }

    pub fn ends_transaction(&self) -> bool {
        self.json(Part::Transaction).is_some_and(|json| json.ends_with(LAST_ENDING))
    }

    /// The same event at another place in its transaction, or at none.
    #[must_use]
    pub fn with_index(&self, index: Option<Index>) -> Self {
        let (place, mut ending) = (self.parts.get(Part::Transaction), Vec::new());
        if !place.is_empty() {
            end_transaction(&mut ending, index);
        }
        self.spliced(place.start + self.transaction().len()..place.end, &ending)
    }

    /// `range` lies within one part, and behind its start.
    fn spliced(&self, range: Range<usize>, text: &[u8]) -> Self {
        let shifted = |offset: u32| match offset as usize {
            behind if behind >= range.end => (behind + text.len() - range.len()) as u32,
            _ => offset,
        };
        let parts = Parts(self.parts.0.map(|(start, end)| (shifted(start), shifted(end))));
        self.with_body([&self.body[..range.start], text, &self.body[range.end..]].concat(), parts)
    }

    /// The same event for these subscriptions, a JSON array of their ids, instead of any that it was for.
    #[must_use]
    pub fn for_subscriptions(&self, ids: Option<&str>) -> Self {
        const OPENING: &[u8] = br#","subscriptions":"#;
        let (mut parts, had) = (self.parts.clone(), self.parts.get(Part::Subscriptions));
        let end = if had.is_empty() { self.body.len().saturating_sub(1) } else { had.start - OPENING.len() };
        let mut body = self.body[..end].to_vec();
        parts.set(Part::Subscriptions, 0..0);
        if let Some(ids) = ids {
            body.extend_from_slice(OPENING);
            parts.set(Part::Subscriptions, body.len()..body.len() + ids.len());
            body.extend_from_slice(ids.as_bytes());
        }
        body.push(b'}');
        self.with_body(body, parts)
    }

    fn with_body(&self, body: Vec<u8>, parts: Parts) -> Self {
        Self {
            name: self.name.clone(),
            category: self.category.clone(),
            legal_entity: self.legal_entity.clone(),
            former_legal_entity: self.former_legal_entity.clone(),
            parts,
            body: body.into(),
            ..*self
        }
    }
}

fn key_text(json: &str) -> Option<Cow<'_, str>> {
    if !json.starts_with('{') || !json.contains([',', ' ']) {
        return json_text(json);
    }
    let columns: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
    serde_json::to_string(&columns).ok().map(Cow::Owned)
}

/// A string's characters, nothing for null, and the JSON of anything else.
pub fn json_text(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => Some(plain.into()),
        Some(_) => serde_json::from_str(json).ok().map(Cow::Owned),
        None => (json != "null").then_some(json.into()),
    }
}

pub fn write_json_string(out: &mut Vec<u8>, text: &str) {
    // A fold has no early exit, so it is vectorised, and most text needs no escaping.
    if text.bytes().fold(false, |found, byte| found | (byte < b' ') | (byte == b'"') | (byte == b'\\')) {
        // Writing a string to a vector cannot fail.
        let _ = serde_json::to_writer(out, text);
    } else {
        [b"\"", text.as_bytes(), b"\""].into_iter().for_each(|part| out.extend_from_slice(part));
    }
}
