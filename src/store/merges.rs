//! Coalescing: a lane's changes are stored as a request for each row, which later changes are merged into.
//!
//! Invariant: a lane's requests are sent in the order of their ids, and a change is merged only into the latest one of
//! its key, and only if no event of the whole table has come since. So each key's events keep their order, and none
//! passes a truncate. Nothing is kept in memory from one save to the next.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::batch::{self, Encoding};
use super::trace::Fate;
use super::{CALL_LIMIT, Store, heads_and_payloads, serve};
use crate::model::{ControlNumber, Event, KeyHash, LaneId, Micros, RequestId};
use crate::postgres::{Result, within};
use crate::view::merge;

/// The key of an event that has none, and so follows and precedes all of its table's.
pub const WHOLE_TABLE: KeyHash = KeyHash(0);

/// One lane's changes on their way to the store, in order.
#[derive(Debug)]
pub struct Merge {
    pub lane: LaneId,
    pub events: Vec<Arc<Event>>,
    /// The requests up to this one may be on their way to the endpoint, and stay as they are.
    pub loaded_through: RequestId,
}

/// A request, as it is stored or will be.
#[derive(Clone, Debug)]
pub struct Merged {
    /// `None` until it is stored.
    pub id: Option<RequestId>,
    pub keys: Vec<KeyHash>,
    pub since: ControlNumber,
    pub event: Arc<Event>,
}

pub fn keys_of(event: &Event) -> Vec<KeyHash> {
    let keys: Vec<_> = event.key_hashes().collect();
    if keys.is_empty() { vec![WHOLE_TABLE] } else { keys }
}

/// The requests to write, the new ones in order. `open` has those that may be merged into, by key.
pub fn coalesce(events: Vec<Arc<Event>>, mut open: HashMap<KeyHash, Merged>) -> Vec<Merged> {
    let (mut written, mut latest) = (Vec::<Merged>::new(), HashMap::<KeyHash, usize>::new());
    for event in events {
        let keys = keys_of(&event);
        if let Some(earlier) = latest.get(&keys[0]).map(|&index| &mut written[index])
            && let Some(merged) = merge(&earlier.event, &event)
        {
            earlier.event = Arc::new(merged);
            continue;
        }
        if keys[0] == WHOLE_TABLE {
            (open, latest) = Default::default();
        }
        let stored = keys.iter().fold(None, |stored, key| stored.or(open.remove(key)));
        latest.extend(keys.iter().map(|&key| (key, written.len())));
        let merged = stored.and_then(|stored| Some(Merged { event: merge(&stored.event, &event)?.into(), ..stored }));
        written.push(merged.unwrap_or(Merged { id: None, keys, since: event.number, event }));
    }
    written
}

#[derive(Deserialize)]
struct OpenHead {
    id: RequestId,
    key: KeyHash,
    #[serde(flatten)]
    encoding: Encoding,
}

#[derive(Debug, Serialize)]
struct WrittenHead<'a> {
    id: Option<RequestId>,
    keys: &'a [KeyHash],
    since: ControlNumber,
    control_number: ControlNumber,
    committed_at: Micros,
}

impl Store {
    /// Inside a save's transaction, which keeps the requests that it reads locked. Returns the events that were
    /// merged into later ones.
    pub(super) async fn write_merge(&self, Merge { lane, events, loaded_through }: Merge) -> Result<Fate> {
        let mut keys: Vec<_> = events.iter().flat_map(|event| event.key_hashes()).collect();
        keys.sort_unstable();
        keys.dedup();
        let given = json!({"lane": lane, "keys": keys, "loaded_through": loaded_through});
        let (rows, mut open) = (self.fetch_in_turn("mergeable", given).await?, HashMap::new());
        for (OpenHead { id, key, encoding }, payload) in heads_and_payloads(&rows)? {
            for stored in encoding.unpack(payload, ControlNumber(i64::MIN)).flatten() {
                let since = stored.event.number;
                open.insert(key, Merged { id: Some(id), keys: vec![key], since, event: stored.event });
            }
        }
        let earlier: HashMap<_, _> = open.values().map(|stored: &Merged| (stored.id, stored.event.number)).collect();
        let mut absorbed: BTreeSet<_> = events.iter().map(|event| event.number).collect();
        let written = coalesce(events, open);
        for Merged { id, event, .. } in &written {
            absorbed.extend(earlier.get(id));
            absorbed.remove(&event.number);
        }
        let heads = written.iter().map(|Merged { id, keys, since, event }| WrittenHead {
            id: *id,
            keys,
            since: *since,
            control_number: event.number,
            committed_at: event.committed_at,
        });
        let given = json!({"lane": lane, "format": batch::FORMAT, "requests": heads.collect::<Vec<_>>()});
        let payloads: Vec<_> = written.iter().map(|it| batch::pack(std::slice::from_ref(&it.event))).collect();
        let payloads: Vec<_> = payloads.iter().map(|payload| Some(&**payload)).collect();
        within(CALL_LIMIT, serve(&self.session, "save_merged", &given, &payloads))
            .await
            .map(|()| Fate::merged(lane, absorbed))
    }
}
