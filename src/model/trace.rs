//! What the trace keeps of a change: no values, and of its key and its correlation id only a short hash.

use std::sync::Arc;

use serde::Serialize;

use super::{ControlNumber, EndpointId, EntityId, Micros};

/// Among ten million changes, one search in a hundred thousand finds a stranger's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TraceHash(pub [u8; 5]);

impl TraceHash {
    pub fn of(text: &[u8]) -> Self {
        Self(ring::digest::digest(&ring::digest::SHA256, text).as_ref().first_chunk().copied().unwrap_or_default())
    }
}

#[derive(Debug)]
pub struct Traced {
    pub number: ControlNumber,
    pub committed_at: Micros,
    pub key: Option<TraceHash>,
    pub correlation: Option<TraceHash>,
    pub form: Arc<Form>,
}

/// What many changes share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Form {
    pub entity_id: EntityId,
    /// The last word of the event's name.
    pub word: String,
    pub decisions: Vec<(EndpointId, Decision)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Sent,
    FilteredOut,
    Suppressed,
}
