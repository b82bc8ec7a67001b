//! Decides which endpoints see a change or a raised event, as which event, and in which version.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use serde_json::value::RawValue;

use super::filter;
use super::layout::Change;
use super::render::{DataEvent, Heading, Renderer};
use super::view::View;
use crate::model::{Captured, ControlNumber, Defect, EndpointId, Event, LaneId, Progress, Routed};
use crate::store::{Backfill, Condition, Raised, Route, Routing};
use crate::wal::pgoutput::{Operation, Value};

const UNKNOWN_LEGAL_ENTITY: &str = "its legal entity is unknown: the column was renamed or dropped, \
    or the row came from a table or partition without REPLICA IDENTITY FULL";

pub struct Entity {
    pub routing: Routing,
    headings: [Heading; 5],
}

impl Entity {
    pub fn new(routing: Routing) -> Self {
        Self { headings: DataEvent::ALL.map(|event| heading(&routing, event.word())), routing }
    }

    pub fn truncate(&self, number: ControlNumber, renderer: &mut Renderer, out: &mut Captured) {
        for route in self
            .endpoints()
            .filter_map(|routes| routes.iter().find(|route| *route.event == *DataEvent::Truncated.word()))
        {
            let version = route.version.unwrap_or(self.routing.version);
            let event = Arc::new(renderer.truncated(number, &self.headings[DataEvent::Truncated as usize], version));
            out.events.push(Routed { lane: self.lane(route.endpoint_id), event, defect: None });
        }
    }

    pub fn route(&self, number: ControlNumber, change: &Change<'_>, renderer: &mut Renderer, out: &mut Captured) {
        let before = change.old.as_deref().map(|old| legal_entity(change, old));
        let after = change.new.as_deref().map(|new| legal_entity(change, new));
        let owner = after.or(before).unwrap_or(Value::Null);
        let former_owner = before.filter(|&before| before != Value::Unsent && owner != Value::Unsent).unwrap_or(owner);
        // Most endpoints want what the one before them did.
        let mut last: Option<(DataEvent, Option<u32>, Arc<Event>)> = None;

        for routes in self.endpoints() {
            let has_moved = former_owner != owner && routes.iter().any(|route| route.legal_entity.is_some());
            let sees = |owner, through: DataEvent| {
                let shows_it = |route: &&Route| [through.word(), DataEvent::Updated.word()].contains(&&*route.event);
                routes.iter().filter(shows_it).any(|route| covers(route, owner))
            };
            let (kind, owner) = match change.operation {
                Operation::Insert => (DataEvent::Created, owner),
                Operation::Delete => (DataEvent::Deleted, owner),
                // A row that moves must not show one legal entity's values to another.
                Operation::Update if has_moved && !sees(former_owner, DataEvent::Deleted) => {
                    (DataEvent::Created, owner)
                }
                Operation::Update if has_moved && !sees(owner, DataEvent::Created) => {
                    (DataEvent::Deleted, former_owner)
                }
                Operation::Update => (DataEvent::Updated, owner),
            };
            let wants = |route: &&Route| {
                *route.event == *kind.word()
                    && (covers(route, owner) || (kind == DataEvent::Updated && covers(route, former_owner)))
            };
            let Some((route, doubt)) = choose(routes.iter().filter(wants), change, kind) else { continue };
            let view = change.layout.view(route.version);
            if kind == DataEvent::Updated && former_owner == owner && changes_only_what_is_hidden(change, view) {
                continue;
            }
            let event = match last.take().filter(|last| (last.0, last.1) == (kind, route.version)) {
                Some((.., event)) => event,
                None => Arc::new(renderer.row(number, &self.headings[kind as usize], kind, owner, change, view)),
            };
            last = Some((kind, route.version, event.clone()));
            out.events.push(Routed { lane: self.lane(route.endpoint_id), event, defect: defect(view, doubt, owner) });
        }
    }

    fn row_routes(&self, lane: LaneId) -> impl Iterator<Item = &Route> + Clone {
        let routes = self.routing.routes.iter();
        routes.filter(move |route| self.lane(route.endpoint_id) == lane && *route.event != *DataEvent::Truncated.word())
    }

    pub fn sends_rows_to(&self, lane: LaneId) -> bool {
        self.row_routes(lane).next().is_some()
    }

    /// Whether a backfill may leave rows out.
    pub fn filters(&self, job: &Backfill) -> bool {
        job.legal_entity.is_some()
            || !job.conditions.is_empty()
            || self.row_routes(job.lane).any(|route| route.legal_entity.is_some() || !route.conditions.is_empty())
    }

    /// An existing row goes where it would if it were new; or, if new rows go nowhere, where its changes would.
    pub fn read(
        &self,
        number: ControlNumber,
        job: &Backfill,
        row: &Change<'_>,
        renderer: &mut Renderer,
        out: &mut Captured,
    ) {
        let (kind, owner) = (DataEvent::Read, legal_entity(row, row.row(DataEvent::Read)));
        let wanted = matches(&job.conditions, row, kind);
        if wanted == Ok(false) || !is_of(job.legal_entity.as_deref(), owner) {
            return;
        }
        let routes = self.row_routes(job.lane).filter(|route| covers(route, owner));
        let is_for_new = |route: &Route| *route.event == *DataEvent::Created.word();
        let sends_new = routes.clone().any(is_for_new);
        let Some((route, doubt)) = choose(routes.filter(|route| !sends_new || is_for_new(route)), row, kind) else {
            return;
        };
        let view = row.layout.view(route.version);
        let event = Arc::new(renderer.row(number, &self.headings[kind as usize], kind, owner, row, view));
        out.events.push(Routed { lane: job.lane, event, defect: defect(view, doubt.or(wanted.err()), owner) });
    }

    pub fn backfilled(
        &self,
        number: ControlNumber,
        job: &Backfill,
        progress: &Progress,
        renderer: &mut Renderer,
        out: &mut Captured,
    ) {
        let data = serde_json::json!({
            "backfill": progress.id, "rows": progress.events, "filtered": progress.filtered, "since_control_number": progress.first_number
        });
        let version = self.row_routes(job.lane).find_map(|route| route.version).unwrap_or(self.routing.version);
        let raised = Raised { version, legal_entity: job.legal_entity.clone(), ..Raised::default() };
        let event = renderer.raised(number, &heading(&self.routing, "backfilled"), &raised, &data.to_string());
        out.events.push(Routed { lane: job.lane, event: Arc::new(event), defect: None });
    }

    pub fn raise(
        &self,
        number: ControlNumber,
        raised: &Raised<'_>,
        data: &str,
        renderer: &mut Renderer,
        out: &mut Captured,
    ) {
        let fields = LazyCell::new(|| serde_json::from_str::<HashMap<String, &RawValue>>(data).unwrap_or_default());
        let owner = raised.legal_entity.as_ref().map_or(Value::Null, |name| Value::Text(name.as_bytes()));
        let wants = |route: &Route| {
            *route.event == *raised.event
                && covers(route, owner)
                && route.version.is_none_or(|version| version == raised.version)
                && route
                    .conditions
                    .iter()
                    .all(|it| filter::holds(it, fields.get(&it.column).map_or("null", |json| json.get())))
        };
        let mut rendered = None;
        for route in self.endpoints().filter_map(|routes| routes.iter().find(|route| wants(route))) {
            let render = || Arc::new(renderer.raised(number, &heading(&self.routing, &raised.event), raised, data));
            out.events.push(Routed {
                lane: self.lane(route.endpoint_id),
                event: rendered.get_or_insert_with(render).clone(),
                defect: None,
            });
        }
    }

    fn endpoints(&self) -> impl Iterator<Item = &[Route]> {
        self.routing.routes.chunk_by(|one, other| one.endpoint_id == other.endpoint_id)
    }

    fn lane(&self, endpoint_id: EndpointId) -> LaneId {
        LaneId { endpoint_id, entity_id: self.routing.entity_id }
    }
}

fn heading(routing: &Routing, word: &str) -> Heading {
    Heading::new(&routing.name, word, routing.category.clone(), &routing.source)
}

/// `lacking` is a column that a filter needs.
fn defect(view: &View, lacking: Option<&str>, owner: Value<'_>) -> Option<Arc<Defect>> {
    let doubt = lacking.map(|column| format!("its filter needs the column {column}, which is gone or was not sent"));
    let doubt = doubt.or_else(|| (owner == Value::Unsent).then(|| UNKNOWN_LEGAL_ENTITY.into()));
    view.defect.clone().or_else(|| doubt.map(|cause| Arc::new(Defect::because(cause))))
}

/// The first route whose filters select the change; else the first that cannot tell, and the column that it lacks.
fn choose<'a>(
    routes: impl Iterator<Item = &'a Route>,
    change: &Change<'_>,
    kind: DataEvent,
) -> Option<(&'a Route, Option<&'a str>)> {
    let mut undecided = None;
    for route in routes {
        match selects(route, change, kind) {
            Ok(true) => return Some((route, None)),
            Ok(false) => {}
            Err(column) => _ = undecided.get_or_insert((route, Some(column))),
        }
    }
    undecided
}

/// Fails with the name of a column that it needs and lacks, unless the other conditions already say no.
fn matches<'a>(conditions: &'a [Condition], change: &Change<'_>, kind: DataEvent) -> Result<bool, &'a str> {
    let mut verdict = Ok(true);
    for condition in conditions {
        match change.json(kind, &condition.column) {
            Some(json) if filter::holds(condition, &json) => {}
            Some(_) => return Ok(false),
            None => verdict = Err(condition.column.as_str()),
        }
    }
    verdict
}

fn selects<'a>(route: &'a Route, change: &Change<'_>, kind: DataEvent) -> Result<bool, &'a str> {
    let verdict = matches(&route.conditions, change, kind);
    if verdict == Ok(false) || kind == DataEvent::Read {
        return verdict;
    }
    let has_changed = |name: &String| change.layout.position(name).and_then(|column| change.has_changed(column));
    if route.watch.is_empty() || route.watch.iter().any(|name| has_changed(name) == Some(true)) {
        return verdict;
    }
    route.watch.iter().find(|name| has_changed(name).is_none()).map_or(Ok(false), |name| Err(name))
}

fn changes_only_what_is_hidden(change: &Change<'_>, view: &View) -> bool {
    let width = change.layout.columns.len();
    view.fields.len() != width
        && view.defect.is_none()
        && view.fields.iter().all(|field| change.has_changed(field.column) == Some(false))
        && (0..width).any(|column| change.has_changed(column) == Some(true))
}

/// `Null` if the row belongs to no legal entity, `Unsent` if that cannot be told.
fn legal_entity<'a>(change: &Change<'_>, values: &[Value<'a>]) -> Value<'a> {
    change.layout.legal_entity.map_or(Value::Null, |column| column.map_or(Value::Unsent, |index| values[index]))
}

fn covers(route: &Route, owner: Value<'_>) -> bool {
    is_of(route.legal_entity.as_deref(), owner)
}

fn is_of(legal_entity: Option<&str>, owner: Value<'_>) -> bool {
    legal_entity.is_none_or(|name| owner == Value::Text(name.as_bytes()) || owner == Value::Unsent)
}
