//! Turns the documents that `sql/internal/documents.sql` put in the stream into changes of their entity.
//!
//! Each is a record that says what became of it, and then the record of its columns, if it has any now.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::Deserialize;

use super::table::Table;
use super::tracer::{RenderedChange, Tracer};
use super::{Suppression, protocol};
use crate::model::{Boundary, Captured, Context, EndpointId, EntityId, Oid, Operation, ReadingId, Routed, Value};
use crate::postgres::Result;
use crate::store::Description;
use crate::view::value::record_fields;
use crate::view::{Change, Entity, Renderer};
use crate::wal::pgoutput::Row;

type Fields<'a> = Vec<Option<Cow<'a, str>>>;

/// Read first and alone, since the rest may be a tail's.
#[derive(Deserialize)]
pub struct Address {
    pub entity_id: EntityId,
    pub reading_id: ReadingId,
}

#[derive(Deserialize)]
struct Head {
    columns: Vec<(String, Oid)>,
    description: Description,
    contexts: Vec<Context>,
    suppressed_for: BTreeSet<EndpointId>,
}

type Kept = HashMap<String, Option<String>>;

/// Endpoints that were not sent its last state. They may have that all the same, or still the one before.
#[derive(Deserialize)]
struct Skipped {
    endpoints: BTreeSet<EndpointId>,
    was: Kept,
}

struct Document<'a> {
    outcome: Cow<'a, str>,
    context: Option<usize>,
    /// The columns that were kept of its last state; and its key's, if it has no fields.
    was: Option<Kept>,
    skipped: Option<Skipped>,
    failure: Option<Arc<str>>,
    fields: Option<Fields<'a>>,
}

/// Splits off the first record.
pub fn record(text: &str) -> Result<(Fields<'_>, &str)> {
    record_fields(text).ok_or_else(|| protocol("a document is not a record"))
}

pub fn values<'a>(fields: &'a Fields<'_>) -> Vec<Value<'a>> {
    fields.iter().map(|field| value(field.as_deref())).collect()
}

fn value(text: Option<&str>) -> Value<'_> {
    text.map_or(Value::Null, |text| Value::Text(text.as_bytes()))
}

impl<'a> Document<'a> {
    fn take(rest: &mut &'a str, key_columns: &[String]) -> Result<Self> {
        let (fields, after) = record(rest)?;
        let Ok([Some(outcome), context, was, skipped, key, failure]) = <[_; 6]>::try_from(fields) else {
            return Err(protocol("a document lacks its outcome"));
        };
        let was = was.filter(|_| failure.is_none());
        let mut was: Option<Kept> = was.map(|json| serde_json::from_str(&json)).transpose()?;
        let mut skipped: Option<Skipped> = skipped.map(|json| serde_json::from_str(&json)).transpose()?;
        let mut fields = None;
        match key {
            Some(key) => {
                let parts: Vec<_> =
                    if key_columns.len() == 1 { vec![Some(key.into())] } else { serde_json::from_str(&key)? };
                for kept in [was.get_or_insert_default()].into_iter().chain(skipped.as_mut().map(|it| &mut it.was)) {
                    kept.extend(key_columns.iter().cloned().zip(parts.iter().cloned()));
                }
                *rest = after;
            }
            None => (*fields.get_or_insert_default(), *rest) = record(after)?,
        }
        let context = context.and_then(|place| place.parse().ok());
        Ok(Self { outcome, context, was, skipped, failure: failure.map(Into::into), fields })
    }

    fn row<'b>(&'b self, was: Option<&'b Kept>, head: &Head) -> Row<'b> {
        let new = self.fields.as_ref().map(values);
        let old = was.map(|was| {
            let old_value = |(index, (name, _)): (usize, &(String, Oid))| match (was.get(name), &new) {
                (Some(text), _) => value(text.as_deref()),
                (None, Some(new)) if head.description.key.contains(name) => {
                    new.get(index).copied().unwrap_or(Value::Unsent)
                }
                (None, _) => Value::Unsent,
            };
            head.columns.iter().enumerate().map(old_value).collect::<Vec<_>>()
        });
        let (operation, old, new) = match &*self.outcome {
            "created" => (Operation::Insert, None, new),
            "updated" => (Operation::Update, old, new),
            "deleted" => (Operation::Delete, old, None),
            // Of one that failed, only the key is known.
            _ => (Operation::Update, None, old),
        };
        Row { table: 0, operation, old, old_is_full: true, new }
    }
}

pub fn emit(
    entity: &Entity,
    (head, mut rest): (&str, &str),
    position: &mut Boundary,
    renderer: &mut Renderer,
    tracer: &mut Tracer,
    out: &mut Captured,
) -> Result<()> {
    let head: Head = serde_json::from_str(head)?;
    let table = Table::of_query(&entity.routing, &head.columns, &head.description.key, &head.description);
    let (own_context, mut rendered) = (std::mem::take(&mut renderer.context), Vec::new());
    let suppression = Suppression { is_for_all: false, endpoints: head.suppressed_for.clone() };
    while !rest.is_empty() {
        let document = Document::take(&mut rest, &head.description.key)?;
        renderer.context = document.context.and_then(|place| head.contexts.get(place)).cloned().unwrap_or_default();
        let (number, row) = (position.take_number(), document.row(document.was.as_ref(), &head));
        let mut render = |change: &Change<'_>, out: &mut Vec<Routed>| match &document.failure {
            Some(cause) => entity.failed(number, change, cause, renderer, out),
            None => entity.change(number, change, renderer, out),
        };
        let change = change_of(&table, &row)?;
        render(&change, &mut rendered);
        if let Some(Skipped { endpoints, was }) = &document.skipped {
            let mut others = Vec::new();
            render(&change_of(&table, &document.row(Some(was), &head))?, &mut others);
            others.retain(|it| {
                endpoints.contains(&it.lane.endpoint_id) && rendered.iter().all(|own| own.lane != it.lane)
            });
            rendered.append(&mut others);
        }
        tracer.row(&RenderedChange::new(entity, position, renderer, &rendered, &suppression), &change, &mut out.traced);
        let is_wanted = |it: &Routed| document.failure.is_some() || !suppression.covers(it.lane.endpoint_id);
        out.events.extend(rendered.drain(..).filter(is_wanted));
    }
    renderer.context = own_context;
    Ok(())
}

fn change_of<'a>(table: &'a Table, row: &'a Row<'a>) -> Result<Change<'a>> {
    let mut change = table.change(row).ok_or_else(|| protocol("a document does not match its columns"))?;
    change.old_is_full &= change.old.as_ref().is_some_and(|old| !old.contains(&Value::Unsent));
    Ok(change)
}
