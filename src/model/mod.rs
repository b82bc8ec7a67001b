//! The words that every layer shares.

mod event;
mod mark;
mod routing;
mod row;
mod trace;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

pub use self::event::*;
pub use self::mark::*;
pub use self::routing::*;
pub use self::row::*;
pub use self::trace::*;

/// A time since the Unix epoch, or a duration, in microseconds.
pub type Micros = i64;
pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

/// PostgreSQL's identifier for a table or a type.
pub type Oid = u32;

macro_rules! identifiers {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub i64);
    )*};
}

identifiers! {
    /// Never reused, so a route in old WAL cannot reach a newer endpoint of the same name.
    EndpointId,
    EntityId,
    LimitId,
    ErrorId,
    RequestId,
    BackfillId,
    ErasureId,
    /// What is known of a view's documents since it was activated, or since a tail began.
    ReadingId,
    /// Stands for a key. The error log keeps it, so it is the same in every release.
    KeyHash,
    /// Rises in commit order, with gaps, and is the same each time a change is decoded.
    ControlNumber
}

impl ControlNumber {
    /// The clock term keeps numbers rising after a restore, where a counter or an LSN would go back.
    #[must_use]
    pub fn next(self, committed_at: Micros) -> Self {
        Self(self.0.saturating_add(1).max(committed_at))
    }
}

/// A position in the write-ahead log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 & 0xFFFF_FFFF)
    }
}

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
        text.split_once('/')
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| format!("{text:?} is not a WAL position"))
    }
}

impl From<Lsn> for String {
    fn from(lsn: Lsn) -> Self {
        lsn.to_string()
    }
}

impl TryFrom<String> for Lsn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A point between two transactions, with all that is needed to resume reading there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boundary {
    pub lsn: Lsn,
    pub control_number: ControlNumber,
    pub routing_version: i64,
    /// Of the last transaction.
    pub committed_at: Micros,
}

impl Boundary {
    /// For the next change of the transaction that it is moving through.
    pub fn take_number(&mut self) -> ControlNumber {
        self.control_number = self.control_number.next(self.committed_at);
        self.control_number
    }
}

/// The events of one entity to one endpoint: the unit of order, limits and waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaneId {
    pub endpoint_id: EndpointId,
    pub entity_id: EntityId,
}

/// An event on its way into a lane.
#[derive(Debug)]
pub struct Routed {
    pub lane: LaneId,
    pub event: Arc<Event>,
    /// Why the event goes to the error log instead of its endpoint.
    pub defect: Option<Arc<str>>,
}

/// An event on its way to an endpoint.
#[derive(Debug)]
pub struct Outgoing {
    pub event: Arc<Event>,
    pub entity_id: EntityId,
    /// It is sent beside its lane, and so may follow later events.
    pub is_retry: bool,
    /// It may have spoiled a bundle before.
    pub goes_alone: bool,
    pub sequence: Sequence,
    /// Why it must not leave after all.
    pub withheld: Option<Box<str>>,
}

/// As an event leaves: how many its endpoint was sent before it, and of how many of those the outcome is known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sequence {
    pub sent: usize,
    pub completed: usize,
}

/// What one read of the stream gave. `boundary` is the last one passed; events may follow it.
#[derive(Debug, Default)]
pub struct Captured {
    pub events: Vec<Routed>,
    pub boundary: Option<Boundary>,
    /// Transactions that changed a limit, a pause or the like, which must apply to these events.
    pub config_xids: Vec<u64>,
    pub chunks: Vec<Emitted>,
    /// The number of the last signal that `rowcast wait` left.
    pub wait_barrier: Option<ControlNumber>,
    pub dirty: Vec<DirtyMark>,
    pub turns: Vec<Turn>,
    pub erasures: Vec<ErasurePlace>,
    pub traced: Vec<Traced>,
}

/// The last number of the transaction that made an erasure.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ErasurePlace {
    pub id: ErasureId,
    pub through: ControlNumber,
}

impl Captured {
    /// Whether there is nothing in it to send, to read or to trace.
    pub fn is_idle(&self) -> bool {
        self.events.is_empty() && self.dirty.is_empty() && self.turns.is_empty() && self.traced.is_empty()
    }
}

/// How far a backfill has got.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub id: BackfillId,
    /// The last key that was read: each column's text, in hex. Empty at the start.
    pub after: Vec<String>,
    pub rows_read: u64,
    pub events: u64,
    /// Whether a filter has applied to any chunk.
    pub filtered: bool,
    /// Every row that exists at the end has an event with this number or a higher one.
    pub first_number: Option<ControlNumber>,
    /// The number of its last event that entered the lane.
    pub through: ControlNumber,
    pub done: bool,
}

/// What became of a chunk of a backfill's rows.
#[derive(Clone, Debug)]
pub struct Emitted {
    pub run: u64,
    pub progress: Progress,
    /// Not all of it was emitted, and the run is over.
    pub is_cut: bool,
}

/// How an endpoint or a listener is doing.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HealthRecord {
    pub endpoint_id: EndpointId,
    pub fault: Option<String>,
    pub events_per_second: Option<f64>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Secret(pub SecretString);

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

/// Tells an installation from every other, even one with the same source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Installation(pub String);

impl Installation {
    /// An id for a receiver that drops repeats by itself, and may hear from several installations.
    pub fn qualify(&self, id: impl fmt::Display) -> String {
        format!("{}-{id}", self.0)
    }
}

/// Where an endpoint's events go, or a listener's come from. A change to any of it takes a new connection.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Destination {
    pub name: String,
    /// Unlike its id, differs from that of any endpoint in any other database.
    pub identity: String,
    pub installation: Installation,
    /// Without its password and, for HTTP, its query.
    pub url: String,
    /// The URL's parts, if it is of a built-in kind that has hosts.
    pub server: Option<ServerAddress>,
    /// These three are still percent-encoded.
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub query: Option<Secret>,
    pub options: serde_json::Value,
    pub on_unroutable: OnUnroutable,
    pub bundle_size: usize,
    pub order: Order,
    pub coalesces: bool,
    #[serde(rename = "timeout")]
    pub timeout_ms: Option<u64>,
    #[serde(rename = "secret_cache")]
    pub secret_cache_ms: u64,
}

impl Destination {
    /// Whether the two differ at most in their settings.
    pub fn has_same_target(&self, other: &Self) -> bool {
        (&self.url, &self.password, &self.query, &self.options)
            == (&other.url, &other.password, &other.query, &other.options)
    }

    pub fn bundles_transactions(&self) -> bool {
        self.options["bundle_by"] == "transaction"
    }

    pub fn is_debezium(&self) -> bool {
        self.options["format"] == "debezium"
    }

    pub fn scheme(&self) -> &str {
        self.url.split(':').next().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ServerAddress {
    pub hosts: Vec<Host>,
    /// As written, each with its first character, or empty.
    pub path: String,
    pub query: String,
    pub tls: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Host {
    pub name: String,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnUnroutable {
    Log,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Commit,
    Strict,
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An event with these fields, and the others that every event has.
    pub fn event(fields: serde_json::Value) -> Event {
        let mut body = serde_json::json!({"control_number": 7, "event": "s.t.created", "version": "v2", "category": "s",
                              "source": "my shop", "time": "2027-01-02T00:00:00.123456Z"});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        Event::parse(body.to_string().as_bytes()).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn lsn_survives_its_text(position: u64) {
            prop_assert_eq!(Lsn(position).to_string().parse(), Ok(Lsn(position)));
        }

        #[test]
        fn numbers_rise_whatever_the_clock_does(times in prop::collection::vec(0..1i64 << 52, 1..50)) {
            let mut last = ControlNumber(0);
            for time in times {
                let next = last.next(time);
                prop_assert!(next > last && next.0 >= time && next.0 < 1 << 53);
                last = next;
            }
        }
    }
}
