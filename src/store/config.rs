//! Everything that acts at once, without waiting for its place in the stream.
//!
//! PostgreSQL's JSON allows numbers and depths that ours does not. So each endpoint, listener, limit and backfill is
//! decoded on its own, and one that cannot be fails alone. Its head, which says which one it is, skips the rest unread.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::{Backfill, Discard, HeldLane, KeyLookup, Limit, Snapshot};
use crate::format::Layouts;
use crate::model::{
    BackfillId, Destination, EndpointId, EntityId, LaneId, LimitId, Lsn, Micros, ReadingId, RequestId, SECOND,
};
use crate::view::{Concealed, Erasure, Revocation};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Undecoded")]
pub struct Config {
    /// Why nothing may be read or sent.
    pub stop_reason: Option<String>,
    pub snapshot: Snapshot,
    pub flushed_lsn: Lsn,
    /// How far the standbys that a failover may promote have got.
    pub replicated_lsn: Option<Lsn>,
    pub storage_left: i64,
    pub threads: usize,
    pub traces: bool,
    pub endpoints: Vec<EndpointRecord>,
    pub listeners: Vec<ListenerRecord>,
    pub limits: Vec<Limit>,
    pub discards: Vec<Discard>,
    pub retries_due: Vec<LaneId>,
    pub held_keys: Vec<HeldLane>,
    /// Lanes whose subscription is paused, and those that have merged events waiting.
    pub paused_lanes: Vec<LaneId>,
    pub merged_lanes: Vec<LaneId>,
    /// Endpoints in strict order that have an event being retried.
    pub retrying: Vec<EndpointId>,
    pub has_scheduled_due: bool,
    /// Endpoints whose tenant has spent its share of the storage.
    pub cut_off: BTreeSet<EndpointId>,
    pub backfills: Vec<Arc<Backfill>>,
    pub unreadable_backfills: Vec<(BackfillId, String)>,
    /// Those that have stored keys or marks.
    pub dirty_readings: Vec<ReadingId>,
    pub concealed: Arc<Concealed>,
    pub erasures: Vec<Erasure>,
    pub key_lookups: Vec<KeyLookup>,
    /// Changes with the layouts. `None` while no format needs them.
    pub layouts_stamp: Option<String>,
    pub layouts: Arc<Layouts>,
    /// The oldest request to remove concealed fields from stored events.
    pub redaction: Option<RequestId>,
    /// If they were asked for.
    pub rights: Option<Rights>,
    /// What cannot be read and has no row to say so in.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Rights {
    pub revoked: Vec<Revocation>,
    /// How long the check took.
    pub took: Micros,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EndpointRecord {
    pub id: EndpointId,
    pub name: String,
    pub paused: bool,
    pub max_in_flight: usize,
    /// Or why it cannot be read.
    pub destination: Result<Destination, String>,
}

#[derive(Clone, Debug)]
pub struct ListenerRecord {
    pub id: EndpointId,
    pub name: String,
    pub paused: bool,
    /// Or why it cannot be read.
    pub destination: Result<Destination, String>,
}

#[derive(Deserialize)]
struct Undecoded {
    stop_reason: Option<String>,
    snapshot: Snapshot,
    flushed_lsn: Lsn,
    replicated_lsn: Option<Lsn>,
    storage_left: i64,
    threads: usize,
    traces: bool,
    endpoints: Vec<Box<RawValue>>,
    limits: Vec<Box<RawValue>>,
    discards: Vec<Discard>,
    retries_due: Vec<LaneId>,
    held_keys: Vec<HeldLane>,
    paused_lanes: Vec<LaneId>,
    merged_lanes: Vec<LaneId>,
    retrying: Vec<EndpointId>,
    has_scheduled_due: bool,
    cut_off: BTreeSet<EndpointId>,
    backfills: Vec<Box<RawValue>>,
    dirty_readings: Vec<ReadingId>,
    concealed: Arc<Concealed>,
    erasures: Vec<Erasure>,
    key_lookups: Vec<KeyLookup>,
    layouts_stamp: Option<String>,
    redaction: Option<RequestId>,
    rights: Option<Rights>,
}

impl From<Undecoded> for Config {
    fn from(given: Undecoded) -> Self {
        let mut config = Self {
            stop_reason: given.stop_reason,
            snapshot: given.snapshot,
            flushed_lsn: given.flushed_lsn,
            replicated_lsn: given.replicated_lsn,
            storage_left: given.storage_left,
            threads: given.threads,
            traces: given.traces,
            discards: given.discards,
            retries_due: given.retries_due,
            held_keys: given.held_keys,
            paused_lanes: given.paused_lanes,
            merged_lanes: given.merged_lanes,
            retrying: given.retrying,
            has_scheduled_due: given.has_scheduled_due,
            cut_off: given.cut_off,
            dirty_readings: given.dirty_readings,
            concealed: given.concealed,
            erasures: given.erasures,
            key_lookups: given.key_lookups,
            layouts_stamp: given.layouts_stamp,
            redaction: given.redaction,
            rights: given.rights,
            ..Self::default()
        };
        config.add_each("an endpoint", &given.endpoints, Self::add_endpoint);
        config.add_each("a limit", &given.limits, Self::add_limit);
        config.add_each("a backfill", &given.backfills, Self::add_backfill);
        config
    }
}

impl Config {
    fn add_each(&mut self, what: &str, rows: &[Box<RawValue>], add: fn(&mut Self, &RawValue) -> Result<(), String>) {
        for row in rows {
            if let Err(cause) = add(self, row) {
                self.warnings.push(format!("{what} is ignored: {cause}"));
            }
        }
    }

    fn add_endpoint(&mut self, row: &RawValue) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Head {
            id: EndpointId,
            name: String,
            listens: bool,
            paused: bool,
            forbidden_host: Option<String>,
        }
        #[derive(Deserialize)]
        struct Sending {
            max_in_flight: usize,
        }
        let Head { id, name, listens, paused, forbidden_host } = decode(row)?;
        if listens {
            self.listeners.push(ListenerRecord { id, name, paused, destination: decode(row) });
            return Ok(());
        }
        let (max_in_flight, destination) = match decode(row) {
            Ok(Sending { max_in_flight }) => (max_in_flight, decode(row)),
            Err(cause) => (0, Err(cause)),
        };
        let forbidden = |host| Err(format!("{host} is not in the setting allowed_hosts"));
        let destination = forbidden_host.map_or(destination, forbidden);
        self.endpoints.push(EndpointRecord { id, name, paused, max_in_flight, destination });
        Ok(())
    }

    /// An unreadable limit lets nothing through, since its lanes can wait and what is sent cannot be taken back.
    fn add_limit(&mut self, row: &RawValue) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Head {
            id: LimitId,
            entity_id: Option<EntityId>,
            endpoint_id: Option<EndpointId>,
            delays: bool,
        }
        let Head { id, entity_id, endpoint_id, delays } = decode(row)?;
        let limit = match decode(row) {
            Err(cause) if delays => {
                self.warnings.push(format!("the lanes of limit {} wait: {cause}", id.0));
                Limit { id, entity_id, endpoint_id, events: 0, per: SECOND, delays, description: cause }
            }
            decoded => decoded?,
        };
        self.limits.push(limit);
        Ok(())
    }

    fn add_backfill(&mut self, row: &RawValue) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Head {
            progress: Progress,
        }
        #[derive(Deserialize)]
        struct Progress {
            id: BackfillId,
        }
        match decode(row) {
            Ok(backfill) => self.backfills.push(backfill),
            Err(cause) => self.unreadable_backfills.push((decode::<Head>(row)?.progress.id, cause)),
        }
        Ok(())
    }
}

fn decode<T: DeserializeOwned>(row: &RawValue) -> Result<T, String> {
    serde_json::from_str(row.get()).map_err(|error| {
        // The position is in a text that nobody else sees.
        let cause = error.to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        format!("its configuration cannot be read: {cause}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_limit_holds_only_its_own_lanes() {
        let config: Config = serde_json::from_str(
            r#"{"snapshot": {"next": 1, "running": []}, "flushed_lsn": "0/0", "storage_left": 1, "threads": 1,
                "concealed": {}, "endpoints": [], "discards": [], "retries_due": [], "held_keys": [], "cut_off": [],
                "paused_lanes": [], "merged_lanes": [], "retrying": [], "has_scheduled_due": false, "traces": true,
                "backfills": [], "dirty_readings": [], "erasures": [], "key_lookups": [], "limits": [
                {"id": 1, "entity_id": 7, "events": 1e400, "per": 1, "delays": true, "description": ""},
                {"id": 2, "events": 1e400, "per": 1, "delays": false, "description": ""},
                {"id": 3, "events": 5, "per": 1, "delays": true, "description": ""}]}"#,
        )
        .unwrap();
        let limits: Vec<_> = config.limits.iter().map(|limit| (limit.entity_id, limit.events)).collect();
        assert_eq!(limits, [(Some(EntityId(7)), 0), (None, 5)]);
        assert_eq!(config.warnings.len(), 2);
    }
}
