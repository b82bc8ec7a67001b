//! Writes an event's JSON. `sql/api/backlog.sql` relies on the order of the fields up to `source`.

use std::io::Write;
use std::sync::Arc;

use super::layout::{Change, Layout};
use super::value::{self, write_string};
use super::view::{Field, View};
use crate::model::{ControlNumber, Event, Micros};
use crate::store::{Context, Raised};
use crate::wal::charset::lossy;
use crate::wal::pgoutput::{Transaction, Value};

const KEPT_CAPACITY: usize = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataEvent {
    Created,
    Updated,
    Deleted,
    Truncated,
    Read,
}

impl DataEvent {
    pub const ALL: [Self; 5] = [Self::Created, Self::Updated, Self::Deleted, Self::Truncated, Self::Read];

    pub fn word(self) -> &'static str {
        ["created", "updated", "deleted", "truncated", "read"][self as usize]
    }
}

/// What every event of one name starts with.
pub struct Heading {
    name: Arc<str>,
    category: Arc<str>,
    before_version: String,
    before_legal_entity: String,
    after_legal_entity: String,
}

impl Heading {
    pub fn new(entity: &str, word: &str, category: Arc<str>, source: &str) -> Self {
        let name: Arc<str> = format!("{entity}.{word}").into();
        let quoted = |text: &str| serde_json::Value::from(text);
        Self {
            before_version: format!(r#","event":{},"version":"v"#, quoted(&name)),
            before_legal_entity: format!(r#"","category":{}"#, quoted(&category)),
            after_legal_entity: format!(r#","source":{}"#, quoted(source)),
            category,
            name,
        }
    }
}

#[derive(Default)]
pub struct Renderer {
    committed_at: Micros,
    transaction: Vec<u8>,
    pub context: Context,
    out: Vec<u8>,
    /// Columns of the current event whose bytes were not UTF-8.
    malformed: Vec<usize>,
}

impl Renderer {
    pub fn begin(&mut self, Transaction { commit_lsn, committed_at, id }: Transaction) {
        let time = jiff::Timestamp::from_microsecond(committed_at).unwrap_or_default();
        (self.committed_at, self.context) = (committed_at, Context::default());
        self.transaction.clear();
        let _ = write!(self.transaction, r#","time":"{time:.6}","transaction":{{"id":{id},"lsn":"{commit_lsn}"}}"#);
    }

    pub fn truncated(&mut self, number: ControlNumber, heading: &Heading, version: u32) -> Event {
        self.start(number, heading, version, None, None);
        self.finish(number, heading, None)
    }

    pub fn raised(&mut self, number: ControlNumber, heading: &Heading, raised: &Raised<'_>, data: &str) -> Event {
        self.start(number, heading, raised.version, raised.legal_entity.as_deref(), raised.correlation_id.as_deref());
        let out = &mut self.out;
        if raised.test {
            out.extend_from_slice(br#","test":true"#);
        }
        let _ = raised.subscription.map(|id| write!(out, r#","subscription":{id}"#));
        text_field(out, br#","key":"#, raised.key.as_deref());
        let _ = write!(out, r#","data":{data}"#);
        let _ = raised.parameters.map(|parameters| write!(out, r#","parameters":{parameters}"#));
        self.finish(number, heading, raised.legal_entity.as_deref().map(Into::into))
    }

    pub fn row(
        &mut self,
        number: ControlNumber,
        heading: &Heading,
        kind: DataEvent,
        owner: Value<'_>,
        change: &Change<'_>,
        view: &View,
    ) -> Event {
        let legal_entity = match owner {
            Value::Text(name) => Some(lossy(name).into()),
            Value::Null | Value::Unsent => None,
        };
        let (layout, row) = (change.layout, change.row(kind));
        let old = change.old.as_deref().filter(|_| kind == DataEvent::Updated);
        let (fields, key) = (|| view.fields.iter(), || view.key.iter().map(|&index| &view.fields[index]));
        let has_key = |row: &[Value<'_>]| !view.key.is_empty() && key().all(|field| row[field.column] != Value::Unsent);

        self.start(number, heading, view.version, legal_entity.as_deref(), None);
        if has_key(row) {
            self.object(br#","key":{"#, layout, row, key());
        }
        if let Some(old) = old.filter(|old| has_key(old) && key().any(|field| old[field.column] != row[field.column])) {
            self.object(br#","old_key":{"#, layout, old, key());
        }
        self.object(br#","data":{"#, layout, row, fields());
        if let Some(old) = old.filter(|_| change.old_is_full) {
            self.object(br#","before":{"#, layout, old, fields());
            self.names(
                br#","changed":["#,
                fields().filter(|field| old[field.column] != row[field.column]).map(|field| &field.name),
            );
        }
        let unsent = fields().filter(|field| row[field.column] == Value::Unsent).map(|field| &field.name);
        let mut unavailable = unsent.chain(&view.unavailable).peekable();
        if unavailable.peek().is_some() {
            self.names(br#","unavailable":["#, unavailable);
        }
        if let Some(&first) = self.malformed.first() {
            if !layout.warned_of_bad_text.replace(true) {
                let column = &layout.columns[first].0;
                tracing::warn!("column {column} in {} holds bytes that are not text; they are sent as ?", heading.name);
            }
            let malformed = std::mem::take(&mut self.malformed);
            self.names(
                br#","malformed":["#,
                fields().filter(|field| malformed.contains(&field.column)).map(|field| &field.name),
            );
        }
        self.finish(number, heading, legal_entity)
    }

    fn start(
        &mut self,
        number: ControlNumber,
        heading: &Heading,
        version: u32,
        legal_entity: Option<&str>,
        correlation_id: Option<&str>,
    ) {
        let (out, mut digits) = (&mut self.out, itoa::Buffer::new());
        out.extend_from_slice(br#"{"control_number":"#);
        out.extend_from_slice(digits.format(number.0).as_bytes());
        out.extend_from_slice(heading.before_version.as_bytes());
        out.extend_from_slice(digits.format(version).as_bytes());
        out.extend_from_slice(heading.before_legal_entity.as_bytes());
        text_field(out, br#","legal_entity":"#, legal_entity);
        out.extend_from_slice(heading.after_legal_entity.as_bytes());
        out.extend_from_slice(&self.transaction);
        text_field(out, br#","correlation_id":"#, correlation_id.or(self.context.correlation_id.as_deref()));
        text_field(out, br#","acting_user":"#, self.context.acting_user.as_deref());
        let _ = self.context.chain_depth.map(|depth| write!(out, r#","chain_depth":{depth}"#));
    }

    fn finish(&mut self, number: ControlNumber, heading: &Heading, legal_entity: Option<Box<str>>) -> Event {
        self.out.push(b'}');
        let body = self.out.as_slice().into();
        self.out.clear();
        self.out.shrink_to(KEPT_CAPACITY);
        let (name, category) = (heading.name.clone(), heading.category.clone());
        Event { number, committed_at: self.committed_at, name, category, legal_entity, body }
    }

    fn object<'a>(
        &mut self,
        opening: &[u8],
        layout: &Layout,
        row: &[Value<'_>],
        fields: impl Iterator<Item = &'a Field>,
    ) {
        self.out.extend_from_slice(opening);
        for field in fields.filter(|field| row[field.column] != Value::Unsent) {
            self.out.extend_from_slice(&field.label);
            if !value::write_column(&mut self.out, &layout.columns[field.column].1, row[field.column]) {
                self.malformed.push(field.column);
            }
            self.out.push(b',');
        }
        self.close(b'}');
    }

    fn names<'a>(&mut self, opening: &[u8], names: impl Iterator<Item = &'a String>) {
        self.out.extend_from_slice(opening);
        for name in names {
            write_string(&mut self.out, name);
            self.out.push(b',');
        }
        self.close(b']');
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }
}

fn text_field(out: &mut Vec<u8>, opening: &[u8], text: Option<&str>) {
    if let Some(text) = text {
        out.extend_from_slice(opening);
        write_string(out, text);
    }
}
