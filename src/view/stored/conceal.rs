//! Takes out of an event what has become private since it was made.

use std::collections::HashMap;
use std::sync::Arc;

use super::body::Body;
use crate::model::{Event, Mask, Part, Value};
use crate::view::mask;
use crate::view::select::owner_named;
use crate::view::value::Shape;

pub struct Concealment<'a> {
    pub excluded: &'a [String],
    pub masks: Option<&'a HashMap<String, Mask>>,
    /// Only the key stays.
    pub erases: bool,
}

impl Concealment<'_> {
    /// `None` if the event shows none of it.
    pub fn apply(&self, event: &Event) -> serde_json::Result<Option<Event>> {
        let mut masks = self.remaining_masks(event)?;
        if self.excluded.is_empty() && masks.is_empty() && !self.erases {
            return Ok(None);
        }
        let body = Body::of(event)?;
        masks.retain(|(name, _)| body.names().any(|shown| shown == name));
        let erases = self.erases && (body.data.len() > body.key.len() || body.before.is_some());
        if !erases && masks.is_empty() && !body.names().any(|name| self.excluded.contains(name)) {
            return Ok(None);
        }
        let mut layout = body.layout(body.names().cloned(), self.excluded);
        for (name, shape) in &mut layout.columns {
            if let Some(&(_, mask)) = masks.iter().find(|(masked, _)| masked == name) {
                *shape = Arc::new(Shape::Masked(mask, Arc::new(Shape::Json)));
            }
        }
        let owner = owner_named(event.legal_entity.as_deref());
        let mut change = body.change(&layout, [owner; 2]);
        if erases {
            for row in [&mut change.old, &mut change.new].into_iter().flatten() {
                let values = row.to_mut().iter_mut().zip(body.names());
                values.filter(|(_, name)| !body.key.contains_key(*name)).for_each(|(value, _)| *value = Value::Unsent);
            }
            change.old_is_full = false;
        }
        let heading = body.heading(event.kind);
        let concealed = body.renderer().row(event.number, &heading, owner, &change, &layout.current, body.still_exists);
        let concealed = concealed.for_subscriptions(event.json(Part::Subscriptions));
        Ok(Some(Event { former_legal_entity: event.former_legal_entity.clone(), ..concealed }))
    }

    /// Without reading the rest of the body, since nearly all events have their masks from the start.
    fn remaining_masks(&self, event: &Event) -> serde_json::Result<Vec<(&str, Mask)>> {
        let Some(wanted) = self.masks else { return Ok(Vec::new()) };
        let had: HashMap<String, Mask> = serde_json::from_str(event.json(Part::Masked).unwrap_or("{}"))?;
        let remaining = |(name, &mask): (&'_ String, _)| mask::remaining(had.get(name).copied(), mask);
        Ok(wanted.iter().filter_map(|wanted| Some((wanted.0.as_str(), remaining(wanted)?))).collect())
    }
}
