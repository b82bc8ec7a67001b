//! What applies to events after they were selected: columns made private since, erased rows and revoked rights.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use super::erasure::Erased;
use super::select::{self, covers, owner_named};
use super::stored::Concealment;
use crate::model::{EndpointId, EntityId, Event, Kind, LaneId, Mask, Outgoing, Route, Value};

type ByVersion<T> = HashMap<EntityId, HashMap<u32, T>>;

/// The fields to remove, and those to mask.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Concealed {
    fields: ByVersion<Vec<String>>,
    masks: ByVersion<HashMap<String, Mask>>,
}

impl Concealed {
    pub fn masks(&self) -> impl Iterator<Item = Mask> {
        self.masks.values().flat_map(HashMap::values).flat_map(HashMap::values).copied()
    }
}

/// A lane that has lost the right to some of its events.
#[derive(Clone, Debug, Deserialize)]
pub struct Revocation {
    #[serde(flatten)]
    lane: LaneId,
    cause: String,
    /// The events and legal entities that it may still have.
    allowed: Arc<[Route]>,
}

#[derive(Clone, Default)]
pub struct Screen {
    concealed: Arc<Concealed>,
    erased: Arc<Erased>,
    revoked: Arc<HashMap<LaneId, Revocation>>,
}

impl Screen {
    pub fn set_concealed(&mut self, concealed: Arc<Concealed>) {
        self.concealed = concealed;
    }

    pub fn set_erased(&mut self, erased: Erased) {
        self.erased = Arc::new(erased);
    }

    pub fn set_revoked(&mut self, revoked: &[Revocation]) {
        self.revoked = Arc::new(revoked.iter().map(|revocation| (revocation.lane, revocation.clone())).collect());
    }

    /// For events on their way to an endpoint.
    pub fn pass(&self, endpoint_id: EndpointId, batch: &mut [Outgoing]) {
        let Concealed { fields, masks } = &*self.concealed;
        if fields.is_empty() && masks.is_empty() && self.erased.is_empty() && self.revoked.is_empty() {
            return;
        }
        for Outgoing { event, entity_id, withheld, .. } in batch {
            if withheld.is_some() {
                continue;
            }
            let revocation = self.revoked.get(&LaneId { endpoint_id, entity_id: *entity_id });
            *withheld = match revocation.filter(|revocation| !revocation.allows(event)) {
                Some(revocation) => Some(format!("withheld: {}", revocation.cause).into()),
                None => self.conceal(*entity_id, event).err().map(|error| format!("withheld: {error}").into()),
            };
        }
    }

    /// Returns whether it has removed anything.
    pub fn conceal(&self, entity_id: EntityId, event: &mut Arc<Event>) -> serde_json::Result<bool> {
        if !event.kind.shows_a_row() || event.is_test {
            return Ok(false);
        }
        let Concealed { fields, masks } = &*self.concealed;
        let concealment = Concealment {
            excluded: fields.get(&entity_id).and_then(|it| it.get(&event.version)).map_or(&[], Vec::as_slice),
            masks: masks.get(&entity_id).and_then(|versions| versions.get(&event.version)),
            erases: self.erased.covers(entity_id, event),
        };
        Ok(concealment.apply(event)?.map(|concealed| *event = Arc::new(concealed)).is_some())
    }
}

impl Revocation {
    fn allows(&self, event: &Event) -> bool {
        let owner = owner_named(event.legal_entity.as_deref());
        let may_have =
            |word: &str, owner| self.allowed.iter().any(|route| *route.event == *word && covers(route, owner));
        match event.kind {
            _ if event.is_test => true,
            Kind::Truncated | Kind::Altered => may_have(event.word(), Value::Unsent),
            Kind::Backfilled => select::for_rows(&self.allowed).next().is_some(),
            Kind::Read => select::for_rows(&self.allowed).any(|route| covers(route, owner)),
            _ => {
                let former = event.former_legal_entity.as_deref().map_or(owner, |name| Value::Text(name.as_bytes()));
                may_have(event.word(), owner) && may_have(event.word(), former)
            }
        }
    }
}
