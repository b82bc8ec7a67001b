//! What passes between the daemon and the schema. The field names are those of the JSON in `sql/internal`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::trace::{Block, Fate};
use super::{BacklogBatch, Merge, Stored, batch};
use crate::model::{
    Boundary, ControlNumber, EndpointId, EntityId, ErasurePlace, ErrorId, Event, HealthRecord, KeyHash, LaneId,
    LimitId, Micros, Oid, PrivateTables, Progress, RequestId, Routing, TypeKind,
};
use crate::view::Scope;

/// What the last leader left.
#[derive(Debug, Deserialize)]
pub struct Resume {
    pub slot: String,
    /// The server's clock, which every leader shares.
    pub now: Micros,
    pub checkpoint: Boundary,
    pub private_tables: PrivateTables,
    pub routings: Vec<Routing>,
    pub lanes: Vec<LaneRecord>,
    pub windows: Vec<WindowRecord>,
    pub traced_through: ControlNumber,
}

/// A table's types and key as the catalogs had them at `as_of`.
#[derive(Debug, Default, Deserialize)]
pub struct Description {
    pub types: HashMap<Oid, TypeKind>,
    pub key: Vec<String>,
    /// `None` if the DDL guard puts every change to a type in the stream.
    pub as_of: Option<Micros>,
}

/// Which transactions a query could see. The stream may bring a commit before queries see it.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Snapshot {
    next: u64,
    running: Vec<u64>,
}

impl Snapshot {
    pub fn sees(&self, transaction: u64) -> bool {
        transaction < self.next && !self.running.contains(&transaction)
    }

    /// For an id as the stream has it, which wraps around.
    pub fn sees_recent(&self, transaction: u32) -> bool {
        self.sees(self.next.wrapping_add_signed(transaction.wrapping_sub(self.next as u32).cast_signed().into()))
    }
}

#[derive(Debug, Deserialize)]
pub struct Backfill {
    #[serde(flatten)]
    pub scope: Scope,
    /// As it was last saved.
    pub progress: Progress,
    /// How many may be running for its endpoint, itself included.
    pub at_once: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Limit {
    pub id: LimitId,
    pub entity_id: Option<EntityId>,
    pub endpoint_id: Option<EndpointId>,
    pub events: u64,
    pub per: Micros,
    /// False in `warn` mode.
    pub delays: bool,
    pub description: String,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Discard {
    #[serde(flatten)]
    pub lane: LaneId,
    pub through: ControlNumber,
}

/// Written in one transaction.
#[derive(Debug, Default, Serialize)]
pub struct Save {
    pub checkpoint: Option<Boundary>,
    pub lanes: Vec<LaneRecord>,
    /// Encoded only as they are written.
    #[serde(skip)]
    pub batches: Vec<BacklogBatch>,
    #[serde(skip)]
    pub merges: Vec<Merge>,
    pub failures: Vec<Failure>,
    pub retried: Vec<Retried>,
    pub requests: Vec<RequestProgress>,
    pub windows: Vec<WindowRecord>,
    pub health: Vec<HealthRecord>,
    pub backfills: Vec<Progress>,
    pub traffic: Option<Traffic>,
    pub erasures: Vec<ErasurePlace>,
    pub hashed_keys: Vec<KeyLookup>,
    pub trace: Vec<Block>,
    pub fates: Vec<Fate>,
}

/// The text of each of a key's values, which the daemon is asked to hash, or has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KeyLookup {
    pub id: i64,
    pub key: Vec<String>,
}

/// Events confirmed since the last save, and their times from commit to confirm.
#[derive(Debug, Default, Serialize)]
pub struct Traffic {
    pub events: u64,
    pub latency_sum: f64,
    pub latency_most: Micros,
}

impl Save {
    /// What it adds to the backlog and the error log, before compression.
    pub fn bytes(&self) -> usize {
        let batches = self.batches.iter().map(|batch| batch.bytes);
        let merged = self.merges.iter().flat_map(|merge| &merge.events);
        batches.chain(self.failures.iter().map(|it| &it.event).chain(merged).map(|event| event.weight())).sum()
    }

    pub fn note_request(&mut self, progress: RequestProgress) {
        self.requests.pop_if(|earlier| earlier.id == progress.id);
        self.requests.push(progress);
    }

    pub fn is_empty(&self) -> bool {
        let Self {
            checkpoint,
            lanes,
            batches,
            merges,
            failures,
            retried,
            requests,
            windows,
            health,
            backfills,
            traffic,
            erasures,
            hashed_keys,
            trace,
            fates,
        } = self;
        let events =
            [batches.len(), merges.len(), failures.len(), retried.len(), requests.len(), trace.len(), fates.len()];
        let states = [lanes.len(), windows.len(), health.len(), backfills.len(), erasures.len(), hashed_keys.len()];
        checkpoint.is_none() && traffic.is_none() && events == [0; 7] && states == [0; 6]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneRecord {
    #[serde(flatten)]
    pub lane: LaneId,
    pub settled_through: ControlNumber,
    pub delivered_through: ControlNumber,
    /// How many events are left of a batch that is partly delivered, and the next one's commit time.
    pub head_left: u32,
    pub head_at: Micros,
    pub held_by: Option<LimitId>,
}

/// An event that leaves its lane undelivered.
#[derive(Debug)]
pub struct Failure {
    pub lane: LaneId,
    pub event: Arc<Event>,
    pub reason: FailureReason,
}

#[derive(Debug)]
pub enum FailureReason {
    /// It is logged and retried.
    Refused(String),
    /// It was never offered to the endpoint, and is only logged.
    Unfit(String),
    /// It is no error, and waits in a request until this key is no longer retried.
    Behind(KeyHash),
}

impl Failure {
    pub fn payload(&self) -> Cow<'_, [u8]> {
        match self.reason {
            FailureReason::Behind(_) => batch::pack(std::slice::from_ref(&self.event)).into(),
            _ => Cow::Borrowed(&self.event.body),
        }
    }
}

impl Serialize for Failure {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("endpoint_id", &self.lane.endpoint_id)?;
        map.serialize_entry("entity_id", &self.lane.entity_id)?;
        map.serialize_entry("control_number", &self.event.number)?;
        map.serialize_entry("keys", &self.event.key_hashes().collect::<Vec<_>>())?;
        match &self.reason {
            FailureReason::Behind(root) => {
                map.serialize_entry("behind", root)?;
                map.serialize_entry("committed_at", &self.event.committed_at)?;
                map.serialize_entry("format", &batch::FORMAT)?;
            }
            FailureReason::Refused(cause) | FailureReason::Unfit(cause) => {
                map.serialize_entry("event", &self.event.name)?;
                map.serialize_entry("legal_entity", &self.event.legal_entity)?;
                map.serialize_entry("former_legal_entity", &self.event.former_legal_entity)?;
                map.serialize_entry("cause", cause)?;
                map.serialize_entry("attempted", &matches!(self.reason, FailureReason::Refused(_)))?;
            }
        }
        map.end()
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct HeldLane {
    #[serde(flatten)]
    pub lane: LaneId,
    pub keys: Vec<HeldKey>,
}

/// A key that has a retry or a waiting event, and the key that it waits behind while that one is retried.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct HeldKey(pub KeyHash, pub Option<KeyHash>);

/// The outcome of another attempt at an entry of the error log: no `cause` if it was delivered.
#[derive(Debug, Serialize)]
pub struct Retried {
    pub id: ErrorId,
    pub endpoint_id: EndpointId,
    pub cause: Option<String>,
    /// False if it was not offered to the endpoint, and so is not tried again.
    pub attempted: bool,
}

/// How far a request to move or replay events has got.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct RequestProgress {
    pub id: RequestId,
    pub through: ControlNumber,
    pub left: usize,
}

/// Where an event that is sent beside its lane comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    ErrorLog(ErrorId),
    /// With the progress that settling it makes.
    Request(RequestProgress, RequestKind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    MoveOrReplay,
    /// It has waited for a retry of its key.
    PutAside,
    /// It stands for a row's changes from this number on.
    Merged {
        since: ControlNumber,
    },
}

/// Which of a lane's retries and requests to read.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ResendsWanted {
    #[serde(flatten)]
    pub lane: LaneId,
    pub most_bytes: usize,
    pub most_merged: u64,
    /// Merged events that began up to here do not wait out their time.
    pub due_through: ControlNumber,
}

/// Whole batches of an endpoint's lanes, in the order of their first numbers.
#[derive(Clone, Debug, Serialize)]
pub struct BatchesWanted {
    pub endpoint_id: EndpointId,
    pub from: ControlNumber,
    pub except: Vec<EntityId>,
    pub most_bytes: usize,
}

#[derive(Debug)]
pub struct LoadedBatch {
    pub entity_id: EntityId,
    pub events: Vec<Stored>,
}

#[derive(Debug, Default)]
pub struct Resends {
    pub events: Vec<(Origin, Arc<Event>)>,
    /// Some were found, even if none of those is to be sent.
    pub may_have_more: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WindowRecord {
    pub limit_id: LimitId,
    pub endpoint_id: EndpointId,
    pub buckets: Vec<(Micros, u64)>,
    pub crossed_at: Option<Micros>,
}
