//! The rows whose events keep only their key.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::mask;
use crate::model::{ControlNumber, EntityId, ErasureId, Event, Folding, Part, json_text};

/// Of a longer key, the later columns are looked for either all hashed or all plain.
const MOST_MIXED_COLUMNS: usize = 4;

#[derive(Clone, Debug, Deserialize)]
pub struct Erasure {
    pub id: ErasureId,
    pub entity_id: EntityId,
    key: Vec<String>,
    /// For each of its columns.
    foldings: Vec<Option<Folding>>,
    /// `None` until the stream has come to it, so that all events in hand are from before.
    pub through: Option<ControlNumber>,
}

#[derive(Clone, Default)]
pub struct Erased(HashMap<EntityId, Keys>);

#[derive(Clone, Default)]
struct Keys {
    foldings: Vec<Option<Folding>>,
    /// For each, the last number that is erased.
    through: HashMap<Vec<String>, ControlNumber>,
}

impl Keys {
    fn folded(&self, mut key: Vec<String>) -> Vec<String> {
        for (text, folding) in key.iter_mut().zip(&self.foldings) {
            folding.iter().for_each(|folding| *text = folding.fold(text));
        }
        key
    }
}

impl Erased {
    pub fn of<'a>(erasures: impl Iterator<Item = &'a Erasure>) -> Self {
        let mut erased = Self::default();
        for Erasure { entity_id, key, foldings, through, .. } in erasures {
            let keys =
                erased.0.entry(*entity_id).or_insert_with(|| Keys { foldings: foldings.clone(), ..Keys::default() });
            for spelling in spellings(key) {
                let last = keys.through.entry(keys.folded(spelling)).or_default();
                *last = through.unwrap_or(ControlNumber(i64::MAX)).max(*last);
            }
        }
        erased
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn covers(&self, entity_id: EntityId, event: &Event) -> bool {
        let Some(keys) = self.0.get(&entity_id) else { return false };
        let is_erased = |key| keys.through.get(&keys.folded(key)).is_some_and(|&through| event.number <= through);
        [Part::Key, Part::OldKey].into_iter().filter_map(|part| texts(event.json(part)?)).any(is_erased)
    }
}

/// By their places, since a version may give the columns other names.
fn texts(key: &str) -> Option<Vec<String>> {
    let columns: IndexMap<String, &RawValue> = serde_json::from_str(key).ok()?;
    columns.values().map(|json| Some(json_text(json.get())?.into())).collect()
}

/// Any of a key's columns may have been hashed when an event was made.
fn spellings(key: &[String]) -> impl Iterator<Item = Vec<String>> {
    let hashes: Option<Vec<_>> = key.iter().map(|text| mask::hash(text)).collect();
    let choices = if hashes.is_some() { 1 << key.len().min(MOST_MIXED_COLUMNS) } else { 1 };
    (0..choices).map(move |choice: u32| {
        let is_hashed = |place: usize| choice >> place.min(MOST_MIXED_COLUMNS - 1) & 1 == 1;
        let text = |place| hashes.as_deref().filter(|_| is_hashed(place)).unwrap_or(key)[place].clone();
        (0..key.len()).map(text).collect()
    })
}
