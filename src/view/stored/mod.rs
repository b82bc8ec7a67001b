//! Reads a stored event back into the change that it shows, so that the stream's own rules can be applied to it.

mod body;
mod conceal;
mod merge;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use self::body::{Body, Row};
pub use self::conceal::Concealment;
pub use self::merge::merge;
use super::select::{self, Business, Selected, owner_named};
use crate::model::{Column, Event, Kind, Oid, Part, Routing, Value, json_text};

/// A lane's activations as they are now, for events that were not selected for it.
#[derive(Debug, Deserialize)]
pub struct Selection {
    routing: Routing,
    /// By version.
    layouts: HashMap<u32, Vec<StoredField>>,
}

#[derive(Debug, Deserialize)]
struct StoredField {
    name: String,
    /// Its column's present name, unless that was dropped.
    column: Option<String>,
    /// That column's type, unless its values are now of another kind.
    type_oid: Option<Oid>,
}

#[derive(Debug)]
pub enum Verdict {
    Send(Arc<Event>),
    NotSelected,
    /// Why it cannot be told, or the event cannot be shaped.
    Defect(Arc<str>),
}

impl Verdict {
    pub fn unreadable(error: impl std::fmt::Display) -> Self {
        Self::Defect(format!("the stored event cannot be read: {error}").into())
    }
}

impl Selection {
    pub fn apply(&self, event: &Arc<Event>) -> Verdict {
        if event.json(Part::Subscriptions).is_some() {
            return self.apply(&Arc::new(event.for_subscriptions(None)));
        }
        if event.has_index() {
            return self.apply(&Arc::new(event.with_index(None)));
        }
        let routes = &self.routing.routes[..];
        let as_it_is = |is_selected| if is_selected { Verdict::Send(event.clone()) } else { Verdict::NotSelected };
        match event.kind {
            _ if event.is_test || event.subscription.is_some() => as_it_is(true),
            Kind::Business => {
                let legal_entity = event.legal_entity.as_deref();
                let (business, parsed) =
                    (Business { word: event.word(), version: event.version, legal_entity }, OnceCell::new());
                as_it_is(select::business(routes, &business, || parsed.get_or_init(|| event.fields(Part::Data))))
            }
            Kind::Backfilled => as_it_is(select::for_rows(routes).next().is_some()),
            Kind::Altered => match select::table(routes, Kind::Altered).map(|route| route.version) {
                Some(Some(pin)) if pin != event.version => {
                    Verdict::Defect(format!("it lists the columns of v{}, not those of v{pin}", event.version).into())
                }
                route => as_it_is(route.is_some()),
            },
            Kind::Truncated => match select::table(routes, Kind::Truncated).map(|route| route.version) {
                Some(Some(pin)) if pin != event.version => Body::of(event).map_or_else(Verdict::unreadable, |body| {
                    let heading = body.heading(Kind::Truncated);
                    Verdict::Send(Arc::new(body.renderer().truncated(event.number, &heading, pin)))
                }),
                route => as_it_is(route.is_some()),
            },
            _ => Body::of(event).map_or_else(Verdict::unreadable, |body| self.apply_to_row(event, &body)),
        }
    }

    fn apply_to_row(&self, event: &Arc<Event>, body: &Body<'_>) -> Verdict {
        let known = self.layouts.get(&event.version).map_or(&[][..], Vec::as_slice);
        let column = |name: &String| match known.iter().find(|field| field.name == *name) {
            Some(field) => (field.column.clone().unwrap_or_default(), field.type_oid),
            None => (name.clone(), self.routing.columns.iter().find(|it| it.name == *name).map(|it| it.type_oid)),
        };
        let columns: Vec<_> = (body.names().map(column))
            .map(|(name, type_oid)| Column { name, type_oid: type_oid.unwrap_or(0), in_identity: false })
            .collect();
        let mut layout = body.layout(columns.iter().map(|column| column.name.clone()), &[]);
        layout.skips_unchanged = self.routing.skip_unchanged;
        for pinned in self.routing.pinned.iter().filter(|pinned| pinned.version != event.version) {
            layout.pinned.push((pinned.version, layout.current.pinned(pinned, &columns)));
        }

        // A row that was logged because its legal entity was unknown may show it under the column's present name.
        let shown = self.routing.legal_entity_column.as_ref().and_then(|name| layout.position(name));
        let shown = shown.and_then(|index| body.names().nth(index));
        let owner_in = |row: &Row<'_>| Some(json_text(row.get(shown?)?.get()).map(Cow::into_owned));
        let owner = event.legal_entity.as_deref().map(|name| Some(name.into())).or_else(|| owner_in(&body.data));
        let former = match (&body.before, event.former_legal_entity.as_deref()) {
            (_, Some(name)) => Some(Some(name.to_owned()).filter(|name| !name.is_empty())),
            (Some(before), None) => owner_in(before),
            (None, None) => owner.clone(),
        };
        let is_tenancy_at_stake = self.routing.routes.iter().any(|route| route.legal_entity.is_some());
        let owners = match (&former, &owner) {
            (None, _) | (_, None) if is_tenancy_at_stake => [Value::Unsent; 2],
            _ => [&former, &owner].map(|owner| owner_named(owner.as_ref().and_then(Option::as_deref))),
        };

        let change = body.change(&layout, owners);
        let selected = match event.kind {
            Kind::Read => select::existing_row(&self.routing.routes, &[], &change),
            _ => select::change(&self.routing.routes, &change),
        };
        let Some(selected) = selected else { return Verdict::NotSelected };
        let is_the_same = (selected.kind, selected.projection.version) == (event.kind, event.version)
            && selected.owner == owner_named(event.legal_entity.as_deref());
        match selected.defect() {
            Some(cause) => Verdict::Defect(cause),
            None if is_the_same => Verdict::Send(event.clone()),
            None => {
                let heading = body.heading(selected.kind);
                let (Selected { owner, projection, .. }, still_exists) =
                    (&selected, selected.still_exists || body.still_exists);
                let shaped = body.renderer().row(event.number, &heading, *owner, &change, projection, still_exists);
                Verdict::Send(Arc::new(shaped))
            }
        }
    }
}

#[cfg(test)]
mod tests;
