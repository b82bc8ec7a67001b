//! The records that Debezium 3's PostgreSQL connector gives with Kafka Connect's JSON converter.
//!
//! An event is none, one or several: a delete has its tombstone, and a change of key is a delete and a create.

mod encoding;
mod options;
mod source;
mod table;
mod time;

use std::io::Write;
use std::sync::Arc;

pub use self::options::Options;
use self::options::UnwrappedDeletes;
pub use self::source::AddedField;
use self::source::Source;
use self::table::{Side, Table};
use super::{Layouts, text};
use crate::model::{EntityId, Event, Kind, Micros, Part};

const DELETED_SCHEMA: &str = r#"{"type":"string","optional":true,"field":"__deleted"}"#;

#[derive(Clone, Debug)]
pub struct Record {
    pub topic: Arc<str>,
    pub key: Option<String>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
    /// For a change of key, the other one.
    pub header: Option<(&'static str, String)>,
}

pub struct Debezium {
    options: Options,
    sends_tombstones: bool,
    added: Vec<AddedField>,
    /// What `shapes` were made from.
    layouts: Arc<Layouts>,
    shapes: foldhash::HashMap<(EntityId, u32), Arc<Shape>>,
}

struct Shape {
    table: Table,
    source: Source,
    /// What comes before a payload, and before a null one. Empty without schemas.
    opening: String,
    opening_of_null: String,
}

/// What one record tells.
struct Change<'a> {
    event: &'a Event,
    operation: u8,
    before: Option<Part>,
    after: Option<Part>,
    now: Micros,
}

impl Debezium {
    pub fn new(options: Options, usually_sends_tombstones: bool) -> Result<Self, String> {
        let names = options.added_fields.split(',').map(str::trim).filter(|name| !name.is_empty());
        let parse =
            |name| AddedField::parse(name, &options.added_prefix).ok_or_else(|| format!("there is no field {name}"));
        Ok(Self {
            added: names.map(parse).collect::<Result<_, _>>()?,
            sends_tombstones: options.tombstones.unwrap_or(usually_sends_tombstones),
            options,
            layouts: Arc::default(),
            shapes: Default::default(),
        })
    }

    /// Adds the event's records to `out`, or says why it cannot.
    pub fn write(
        &mut self,
        event: &Event,
        entity_id: EntityId,
        layouts: &Arc<Layouts>,
        now: Micros,
        out: &mut Vec<Record>,
    ) -> Result<(), String> {
        let key_changes = event.json(Part::OldKey).is_some();
        let before = event.json(Part::Before).map(|_| Part::Before);
        let (operation, before, after) = match event.kind {
            // Debezium has nothing like these, so they keep the native format, and a topic of their own.
            kind if kind == Kind::Business || event.is_test => {
                let topic = format!("{}.{}", self.prefix(event), event.name).into();
                out.push(Record {
                    topic,
                    key: event.key().map(Into::into),
                    value: Some(event.body.to_vec()),
                    header: None,
                });
                return Ok(());
            }
            Kind::Created => (b'c', None, Some(Part::Data)),
            Kind::Read => (b'r', None, Some(Part::Data)),
            Kind::Updated if key_changes => (b'd', before.or(Some(Part::OldKey)), None),
            Kind::Updated => (b'u', before, Some(Part::Data)),
            Kind::Deleted => (b'd', Some(Part::Data), None),
            Kind::Truncated => (b't', None, None),
            Kind::Altered | Kind::Backfilled | Kind::Business => return Ok(()),
        };
        let shape = self.shape(event, entity_id, layouts)?;
        let key = |part| shape.table.key(event, part, self.options.key_schemas.unwrap_or(self.options.schemas));
        let record = |key, header| Record { topic: shape.table.topic.clone(), key, value: None, header };
        let change = Change { event, operation, before, after, now };
        if !key_changes {
            return self.tell(&shape, &change, record(key(Part::Key)?, None), out);
        }
        let (old, new) = (key(Part::OldKey)?, key(Part::Key)?);
        self.tell(&shape, &change, record(old.clone(), new.clone().map(|key| ("__debezium.newkey", key))), out)?;
        let creation = Change { operation: b'c', before: None, after: Some(Part::Data), ..change };
        self.tell(&shape, &creation, record(new, old.map(|key| ("__debezium.oldkey", key))), out)
    }

    fn prefix(&self, event: &Event) -> String {
        self.options.topic_prefix.clone().unwrap_or_else(|| text(event, Part::Source).into())
    }

    fn shape(&mut self, event: &Event, entity_id: EntityId, layouts: &Arc<Layouts>) -> Result<Arc<Shape>, String> {
        if !Arc::ptr_eq(layouts, &self.layouts) {
            self.layouts = layouts.clone();
            self.shapes.clear();
        }
        if let Some(shape) = self.shapes.get(&(entity_id, event.version)) {
            return Ok(shape.clone());
        }
        let layout =
            layouts.of(entity_id, event).ok_or_else(|| format!("the types of v{} are not known", event.version))?;
        let prefix = self.prefix(event);
        let table = Table::new(layout, &prefix, &self.options);
        let schemas = self.options.schemas.then(|| self.schemas(&table).map(|schema| opening(&schema)));
        let [opening, opening_of_null] = schemas.unwrap_or_default();
        let shape = Shape {
            table,
            source: Source::new(layout, &prefix, self.options.defaults_for_nulls),
            opening,
            opening_of_null,
        };
        Ok(self.shapes.entry((entity_id, event.version)).or_insert(shape.into()).clone())
    }

    /// Of a value, and of an unwrapped one that is null.
    fn schemas(&self, table: &Table) -> [String; 2] {
        let mut fields = table.field_schemas();
        let row = |more| table.structure("Value", &fields, true, more);
        let (of_null, before, after) = (row(""), row(r#","field":"before""#), row(r#","field":"after""#));
        if !self.options.unwrap {
            return [
                table.structure("Envelope", &[&before, &after, &source::schemas()], false, r#","version":2"#),
                of_null,
            ];
        }
        fields.extend(self.rewrites().then_some(DELETED_SCHEMA));
        fields.extend(self.added.iter().map(|field| &*field.schema));
        [table.structure("Value", &fields, false, ""), of_null]
    }

    fn rewrites(&self) -> bool {
        matches!(self.options.unwrapped_deletes, UnwrappedDeletes::Rewrite | UnwrappedDeletes::RewriteWithTombstone)
    }

    fn tell(&self, shape: &Shape, change: &Change<'_>, tombstone: Record, out: &mut Vec<Record>) -> Result<(), String> {
        let (value, may_have_tombstone) = match (self.options.unwrap, change.operation, self.options.unwrapped_deletes)
        {
            (false, ..) => (Some(self.envelope(shape, change)?), true),
            (true, b't', _) | (true, b'd', UnwrappedDeletes::Drop) => return Ok(()),
            (true, b'd', UnwrappedDeletes::DeleteToTombstone) => (None, false),
            (true, b'd', UnwrappedDeletes::Tombstone) => {
                let ending = if self.options.schemas { "}" } else { "" };
                (Some(format!("{}null{ending}", shape.opening_of_null).into()), false)
            }
            (true, _, mode) => (Some(self.unwrapped(shape, change)?), mode == UnwrappedDeletes::RewriteWithTombstone),
        };
        let follower =
            (change.operation == b'd' && may_have_tombstone && self.sends_tombstones).then(|| tombstone.clone());
        out.push(Record { value, ..tombstone });
        out.extend(follower);
        Ok(())
    }

    fn envelope(&self, shape: &Shape, change: &Change<'_>) -> Result<Vec<u8>, String> {
        let mut out = start(shape, change.event);
        for (label, part, side) in
            [(r#"{"before":"#, change.before, Side::Old), (r#","after":"#, change.after, Side::New)]
        {
            out.extend_from_slice(label.as_bytes());
            match part {
                Some(part) => {
                    shape.table.open_row(change.event, part, side, &mut out).map(|()| close(&mut out, false))?
                }
                None => out.extend_from_slice(b"null"),
            }
        }
        out.push(b',');
        shape.source.write(change.event, change.operation, change.now, &mut out);
        close(&mut out, self.options.schemas);
        Ok(out)
    }

    fn unwrapped(&self, shape: &Shape, change: &Change<'_>) -> Result<Vec<u8>, String> {
        let mut out = start(shape, change.event);
        let side = if change.after.is_some() { Side::New } else { Side::Old };
        shape.table.open_row(change.event, change.after.or(change.before).unwrap_or(Part::Data), side, &mut out)?;
        if self.rewrites() {
            let _ = write!(out, r#""__deleted":"{}","#, side == Side::Old);
        }
        if !self.added.is_empty() {
            let mut envelope = vec![b'{'];
            shape.source.write(change.event, change.operation, change.now, &mut envelope);
            close(&mut envelope, false);
            let envelope: serde_json::Value = serde_json::from_slice(&envelope).map_err(|error| error.to_string())?;
            for AddedField { name_json, place, .. } in &self.added {
                let _ = write!(out, "{name_json}:{},", envelope.pointer(place).unwrap_or_default());
            }
        }
        close(&mut out, self.options.schemas);
        Ok(out)
    }
}

fn start(shape: &Shape, event: &Event) -> Vec<u8> {
    const SOURCE_BYTES: usize = 256;
    let mut out = Vec::with_capacity(shape.opening.len() + event.body.len() + SOURCE_BYTES);
    out.extend_from_slice(shape.opening.as_bytes());
    out
}

fn opening(schema: &str) -> String {
    format!(r#"{{"schema":{schema},"payload":"#)
}

/// Ends an object, and the one that holds it beside its schema.
fn close(out: &mut Vec<u8>, has_schema: bool) {
    out.pop_if(|last| *last == b',');
    out.extend_from_slice(if has_schema { b"}}" } else { b"}" });
}
