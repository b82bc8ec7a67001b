//! Whether one endpoint's routes take a change, a row or a raised event, and as what.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::change::Change;
use super::filter;
use super::projection::Projection;
use crate::model::{Condition, Event, Kind, LegalEntity, Operation, Route, Value};

const UNKNOWN_LEGAL_ENTITY: &str = "its legal entity is unknown: the column was renamed, dropped or is not shown, \
    or the row came from a table or partition without REPLICA IDENTITY FULL";

pub struct Selected<'a> {
    pub kind: Kind,
    pub owner: Value<'a>,
    /// It is `Deleted` because it has stopped matching.
    pub still_exists: bool,
    pub pin: Option<u32>,
    pub projection: &'a Projection,
    /// A column that a filter needs, and that the change lacks.
    lacking: Option<&'a str>,
}

impl Selected<'_> {
    /// Why the event goes to the error log instead of its endpoint.
    pub fn defect(&self) -> Option<Arc<str>> {
        let lacking = |column| format!("its filter needs the column {column}, which is gone or was not sent").into();
        let unknown = || (self.owner == Value::Unsent).then(|| UNKNOWN_LEGAL_ENTITY.into());
        self.projection.defect.clone().or_else(|| self.lacking.map(lacking)).or_else(unknown)
    }
}

pub fn change<'a>(routes: &'a [Route], change: &'a Change<'_>) -> Option<Selected<'a>> {
    let before = change.old.as_deref().map(|old| change.legal_entity(old));
    let after = change.new.as_deref().map(|new| change.legal_entity(new));
    let owner = after.or(before).unwrap_or(Value::Null);
    let former_owner = before.filter(|&before| before != Value::Unsent && owner != Value::Unsent).unwrap_or(owner);
    let has_moved = former_owner != owner && routes.iter().any(|route| route.legal_entity.is_some());
    let sees = |owner, through: Kind| {
        let shows_it = |route: &&Route| is_for(route, through) || is_for(route, Kind::Updated);
        routes.iter().filter(shows_it).any(|route| covers(route, owner))
    };
    let (kind, shown_owner) = match change.operation {
        Operation::Insert => (Kind::Created, owner),
        Operation::Delete => (Kind::Deleted, owner),
        // A row that moves must not show one legal entity's values to another.
        Operation::Update if has_moved && !sees(former_owner, Kind::Deleted) => (Kind::Created, owner),
        Operation::Update if has_moved && !sees(owner, Kind::Created) => (Kind::Deleted, former_owner),
        Operation::Update => {
            let crossing = [(Kind::Created, owner, former_owner), (Kind::Deleted, former_owner, owner)];
            match crossing.into_iter().find_map(|(kind, shown, other)| cross_filter(routes, change, kind, shown, other))
            {
                Some(selected) => return Some(selected),
                None => (Kind::Updated, owner),
            }
        }
    };
    let wants = |route: &&Route| {
        is_for(route, kind) && (covers(route, shown_owner) || (kind == Kind::Updated && covers(route, former_owner)))
    };
    let selected = choose(routes.iter().filter(wants), change, kind, shown_owner)?;
    let is_hidden = kind == Kind::Updated && !has_changed_visibly(change, selected.projection) && former_owner == owner;
    (!is_hidden).then_some(selected)
}

/// An update as `Created`, if its row starts to match, or as `Deleted`, if it stops. In doubt it stays an update.
fn cross_filter<'a>(
    routes: &'a [Route],
    change: &'a Change<'_>,
    kind: Kind,
    owner: Value<'a>,
    other_owner: Value<'_>,
) -> Option<Selected<'a>> {
    let other_side = if kind == Kind::Created { Kind::Deleted } else { Kind::Created };
    let may_show_other_side = |route: &Route| {
        (is_for(route, kind) || is_for(route, Kind::Updated))
            && covers(route, other_owner)
            && matches(&route.conditions, change, other_side) != Ok(false)
    };
    if routes.iter().any(may_show_other_side) {
        return None;
    }
    let wanting = routes.iter().filter(|route| is_for(route, kind) && covers(route, owner));
    let selected = choose(wanting, change, kind, owner).filter(|selected| selected.lacking.is_none())?;
    Some(Selected { still_exists: kind == Kind::Deleted, ..selected })
}

/// An existing row goes where it would if it were new; or, if new rows go nowhere, where its changes would.
pub fn existing_row<'a>(routes: &'a [Route], also: &'a [Condition], row: &'a Change<'_>) -> Option<Selected<'a>> {
    let (wanted, owner) = (matches(also, row, Kind::Read), row.legal_entity(row.row(Kind::Read)));
    if wanted == Ok(false) {
        return None;
    }
    let routes = for_rows(routes).filter(|route| covers(route, owner));
    let sends_new = routes.clone().any(|route| is_for(route, Kind::Created));
    let selected = choose(routes.filter(|route| !sends_new || is_for(route, Kind::Created)), row, Kind::Read, owner)?;
    Some(Selected { lacking: selected.lacking.or(wanted.err()), ..selected })
}

/// For a kind that concerns the whole table.
pub fn table(routes: &[Route], kind: Kind) -> Option<&Route> {
    routes.iter().find(|route| is_for(route, kind))
}

/// The subscriptions that an event which was selected is for.
pub fn subscriptions(routes: &[Route], event: &Event) -> Vec<i64> {
    let owners = [&event.legal_entity, &event.former_legal_entity].map(|name| owner_named(name.as_deref()));
    let serves = |route: &&Route| {
        !route.subscriptions.is_empty()
            && *route.event == *event.word()
            && (event.kind.is_of_the_table() || owners.iter().any(|&owner| covers(route, owner)))
    };
    routes.iter().filter(serves).flat_map(|route| &route.subscriptions).copied().collect()
}

pub struct Business<'a> {
    pub word: &'a str,
    pub version: u32,
    pub legal_entity: Option<&'a str>,
}

/// `fields` is called only if a route has a filter.
pub fn business<'a>(
    routes: &[Route],
    event: &Business<'_>,
    fields: impl Fn() -> &'a HashMap<String, &'a RawValue>,
) -> bool {
    let json = |name: &str| Some(fields().get(name).map_or("null", |json| json.get()));
    routes.iter().any(|route| {
        *route.event == *event.word
            && covers(route, owner_named(event.legal_entity))
            && route.version.is_none_or(|version| version == event.version)
            && filter::matches(&route.conditions, json) == Ok(true)
    })
}

pub fn for_rows(routes: &[Route]) -> impl Iterator<Item = &Route> + Clone {
    routes.iter().filter(|route| !is_for(route, Kind::Truncated) && !is_for(route, Kind::Altered))
}

pub fn owner_named(legal_entity: Option<&str>) -> Value<'_> {
    legal_entity.map_or(Value::Null, |name| Value::Text(name.as_bytes()))
}

pub fn covers(route: &Route, owner: Value<'_>) -> bool {
    is_of(route.legal_entity.as_ref(), owner)
}

/// An unknown owner may be anyone, so that its event is logged and not lost.
pub fn is_of(legal_entity: Option<&LegalEntity>, owner: Value<'_>) -> bool {
    legal_entity.is_none_or(|wanted| match owner {
        Value::Text(name) => wanted.is(name),
        Value::Null => false,
        Value::Unsent => true,
    })
}

fn is_for(route: &Route, kind: Kind) -> bool {
    *route.event == *kind.word()
}

/// The first route whose filters select the change; else the first that cannot tell.
fn choose<'a>(
    routes: impl Iterator<Item = &'a Route>,
    change: &'a Change<'_>,
    kind: Kind,
    owner: Value<'a>,
) -> Option<Selected<'a>> {
    let selected = |route: &Route, lacking| Selected {
        kind,
        owner,
        still_exists: false,
        pin: route.version,
        projection: change.layout.projection(route.version),
        lacking,
    };
    let mut undecided = None;
    for route in routes {
        match selects(route, change, kind) {
            Ok(true) => return Some(selected(route, None)),
            Ok(false) => {}
            Err(column) => _ = undecided.get_or_insert_with(|| selected(route, Some(column))),
        }
    }
    undecided
}

fn matches<'a>(conditions: &'a [Condition], change: &Change<'_>, kind: Kind) -> Result<bool, &'a str> {
    filter::matches(conditions, |name| change.json(kind, name))
}

/// Fails with the name of a column that it needs and lacks, unless the other filters already say no.
fn selects<'a>(route: &'a Route, change: &Change<'_>, kind: Kind) -> Result<bool, &'a str> {
    let verdict = matches(&route.conditions, change, kind);
    if verdict == Ok(false) || kind != Kind::Updated {
        return verdict;
    }
    let verdict = match matches(&route.conditions_before, change, Kind::Deleted) {
        Ok(false) => return Ok(false),
        before => verdict.and(before),
    };
    let has_changed = |name: &String| change.layout.position(name).and_then(|column| change.has_changed(column));
    if route.watch.is_empty() || route.watch.iter().any(|name| has_changed(name) == Some(true)) {
        return verdict;
    }
    route.watch.iter().find(|name| has_changed(name).is_none()).map_or(Ok(false), |name| Err(name))
}

/// False only if no column that is shown has changed. Even then, unless the entity skips those, an update that has
/// changed nothing at all is sent.
fn has_changed_visibly(change: &Change<'_>, projection: &Projection) -> bool {
    let (width, sends_unchanged) = (change.layout.columns.len(), !change.layout.skips_unchanged);
    (sends_unchanged && projection.fields.len() == width)
        || projection.defect.is_some()
        || projection.fields.iter().any(|field| change.has_changed(field.column) != Some(false))
        || (sends_unchanged && (0..width).all(|column| change.has_changed(column) != Some(true)))
}
