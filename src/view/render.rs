//! Writes an event's body, and notes in its head where each part is.

use std::io::Write;
use std::sync::Arc;

use super::change::{Change, Layout};
use super::projection::{Field, Projection};
use super::value;
use crate::model::{
    Context, ControlNumber, Event, Index, Kind, Mask, Micros, Part, Parts, Raised, Transaction, Value, end_transaction,
    lossy, write_json_string,
};

const KEPT_CAPACITY: usize = 256 * 1024;

/// What every event of one name starts with.
pub struct Heading {
    kind: Kind,
    name: Arc<str>,
    category: Arc<str>,
    name_json: String,
    after_version: String,
    source_json: String,
    /// A document stands for no one transaction.
    pub(super) has_transaction: bool,
}

impl Heading {
    pub fn new(entity: &str, word: &str, category: Arc<str>, source: &str) -> Self {
        let name: Arc<str> = format!("{entity}.{word}").into();
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        Self {
            kind: Kind::of(word),
            name_json: quoted(&name),
            after_version: format!(r#"","category":{}"#, quoted(&category)),
            source_json: quoted(source),
            has_transaction: true,
            category,
            name,
        }
    }
}

#[derive(Default)]
pub struct Renderer {
    committed_at: Micros,
    time_json: Vec<u8>,
    transaction_json: Vec<u8>,
    /// How much of that is the same for all of the transaction's events.
    identity_bytes: usize,
    /// How many changes the event stands for, if several.
    pub(super) coalesced: Option<u64>,
    /// The place of the change at hand in the WAL, if its events are to show it.
    lsn: Option<u64>,
    pub context: Context,
    out: Vec<u8>,
    parts: Parts,
    /// Columns of the current event whose bytes were not UTF-8.
    malformed: Vec<usize>,
}

impl Renderer {
    pub fn begin(&mut self, Transaction { commit_lsn, committed_at, id }: Transaction) {
        let time = jiff::Timestamp::from_microsecond(committed_at).unwrap_or_default();
        (self.committed_at, self.context) = (committed_at, Context::default());
        self.time_json.clear();
        self.transaction_json.clear();
        let _ = write!(self.time_json, r#""{time:.6}""#);
        let _ = write!(self.transaction_json, r#"{{"id":{id},"lsn":"{commit_lsn}""#);
        self.identity_bytes = self.transaction_json.len();
        self.set_index(None);
    }

    /// For the events that follow.
    pub fn set_index(&mut self, index: Option<Index>) {
        self.transaction_json.truncate(self.identity_bytes);
        end_transaction(&mut self.transaction_json, index);
    }

    pub fn with_lsn(&mut self, lsn: Option<u64>, render: impl FnOnce(&mut Self)) {
        self.lsn = lsn;
        render(self);
        self.lsn = None;
    }

    /// For rendering a stored event again, whose `malformed` columns no longer look it.
    pub(super) fn like(event: &Event, context: Context, malformed: Vec<usize>) -> Self {
        Self {
            committed_at: event.committed_at,
            time_json: event.json(Part::Time).unwrap_or("null").into(),
            transaction_json: event.json(Part::Transaction).unwrap_or_default().into(),
            lsn: event.json(Part::Lsn).and_then(|digits| digits.parse().ok()),
            context,
            malformed,
            ..Self::default()
        }
    }

    pub fn truncated(&mut self, number: ControlNumber, heading: &Heading, version: u32) -> Event {
        self.start(number, heading, version, None, None);
        self.write_lsn();
        self.finish(number, heading, version)
    }

    fn write_lsn(&mut self) {
        if let Some(lsn) = self.lsn {
            self.part(Part::Lsn, br#","lsn":"#, |this| this.out.extend(itoa::Buffer::new().format(lsn).as_bytes()));
        }
    }

    pub fn raised(&mut self, number: ControlNumber, heading: &Heading, raised: &Raised<'_>, data: &str) -> Event {
        self.start(number, heading, raised.version, raised.legal_entity.as_deref(), raised.correlation_id.as_deref());
        if raised.test {
            self.out.extend_from_slice(br#","test":true"#);
        }
        let _ = raised.subscription.map(|id| write!(self.out, r#","subscription":{id}"#));
        if let Some(key) = &raised.key {
            self.part(Part::Key, br#","key":"#, |this| write_json_string(&mut this.out, key));
        }
        self.part(Part::Data, br#","data":"#, |this| this.out.extend_from_slice(data.as_bytes()));
        let _ = raised.parameters.map(|parameters| write!(self.out, r#","parameters":{parameters}"#));
        Event {
            legal_entity: raised.legal_entity.as_deref().map(Into::into),
            is_test: raised.test,
            subscription: raised.subscription,
            ..self.finish(number, heading, raised.version)
        }
    }

    pub fn row(
        &mut self,
        number: ControlNumber,
        heading: &Heading,
        owner: Value<'_>,
        change: &Change<'_>,
        projection: &Projection,
        still_exists: bool,
    ) -> Event {
        let named = |owner| if let Value::Text(name) = owner { Some(lossy(name).into_boxed_str()) } else { None };
        let (layout, row, legal_entity) = (change.layout, change.row(heading.kind), named(owner));
        let old = change.old.as_deref().filter(|_| heading.kind == Kind::Updated);
        let fields = || projection.fields.iter();
        let key = || projection.key.iter().map(|&index| &projection.fields[index]);
        let has_key =
            |row: &[Value<'_>]| !projection.key.is_empty() && key().all(|field| row[field.column] != Value::Unsent);

        self.start(number, heading, projection.version, legal_entity.as_deref(), None);
        let _ = self.coalesced.map(|changes| write!(self.out, r#","coalesced":{changes}"#));
        self.write_lsn();
        if has_key(row) && !(heading.kind == Kind::Deleted && change.key_was_taken) {
            self.part(Part::Key, br#","key":"#, |this| this.object(layout, row, key()));
        }
        let has_left_key = |old: &&[Value<'_>]| {
            has_key(old) && !change.key_was_taken && key().any(|field| old[field.column] != row[field.column])
        };
        if let Some(old) = old.filter(has_left_key) {
            self.part(Part::OldKey, br#","old_key":"#, |this| this.object(layout, old, key()));
        }
        self.part(Part::Data, br#","data":"#, |this| this.object(layout, row, fields()));
        if let Some(old) = old.filter(|_| change.old_is_full) {
            let changed = fields().filter(|field| old[field.column] != row[field.column]).map(|field| &field.name);
            self.part(Part::Before, br#","before":"#, |this| this.object(layout, old, fields()));
            self.part(Part::Changed, br#","changed":"#, |this| this.names(changed));
        }
        if still_exists {
            self.out.extend_from_slice(br#","still_exists":true"#);
        }
        let unsent = fields().filter(|field| row[field.column] == Value::Unsent).map(|field| &field.name);
        let mut unavailable = unsent.chain(&projection.unavailable).peekable();
        if unavailable.peek().is_some() {
            self.part(Part::Unavailable, br#","unavailable":"#, |this| this.names(unavailable));
        }
        let masked = fields().filter_map(|field| Some((field, layout.columns[field.column].1.mask()?)));
        if masked.clone().next().is_some() {
            self.part(Part::Masked, br#","masked":"#, |this| this.masks(masked));
        }
        if !self.malformed.is_empty() {
            self.list_malformed(heading, layout, projection);
        }
        let former_legal_entity = old.filter(|_| layout.legal_entity.is_some()).and_then(|old| {
            Some(change.legal_entity(old))
                .filter(|&owner| owner != Value::Unsent)
                .map(|it| named(it).unwrap_or_default())
        });
        Event { legal_entity, former_legal_entity, ..self.finish(number, heading, projection.version) }
    }

    fn list_malformed(&mut self, heading: &Heading, layout: &Layout, projection: &Projection) {
        let malformed = std::mem::take(&mut self.malformed);
        let mut shown = projection.fields.iter().filter(|field| malformed.contains(&field.column)).peekable();
        let Some(first) = shown.peek() else { return };
        if !layout.warned_of_bad_text.replace(true) {
            let column = &layout.columns[first.column].0;
            tracing::warn!("column {column} in {} holds bytes that are not text; they are sent as ?", heading.name);
        }
        self.out.extend_from_slice(br#","malformed":"#);
        self.names(shown.map(|field| &field.name));
    }

    fn start(
        &mut self,
        number: ControlNumber,
        heading: &Heading,
        version: u32,
        legal_entity: Option<&str>,
        correlation_id: Option<&str>,
    ) {
        let Self { out, parts, context, time_json, transaction_json, .. } = self;
        let mut digits = itoa::Buffer::new();
        let mut part = |out: &mut Vec<u8>, part, opening: &[u8], json: &[u8]| {
            out.extend_from_slice(opening);
            parts.set(part, out.len()..out.len() + json.len());
            out.extend_from_slice(json);
        };
        out.extend_from_slice(br#"{"control_number":"#);
        out.extend_from_slice(digits.format(number.0).as_bytes());
        part(out, Part::Name, br#","event":"#, heading.name_json.as_bytes());
        out.extend_from_slice(br#","version":"v"#);
        out.extend_from_slice(digits.format(version).as_bytes());
        out.extend_from_slice(heading.after_version.as_bytes());
        text_field(out, br#","legal_entity":"#, legal_entity);
        part(out, Part::Source, br#","source":"#, heading.source_json.as_bytes());
        part(out, Part::Time, br#","time":"#, time_json);
        if heading.has_transaction && !transaction_json.is_empty() {
            part(out, Part::Transaction, br#","transaction":"#, transaction_json);
        }
        if let Some(id) = correlation_id.or(context.correlation_id.as_deref()) {
            let mut json = Vec::new();
            write_json_string(&mut json, id);
            part(out, Part::CorrelationId, br#","correlation_id":"#, &json);
        }
        text_field(out, br#","acting_user":"#, context.acting_user.as_deref());
        let _ = context.chain_depth.map(|depth| write!(out, r#","chain_depth":{depth}"#));
    }

    fn part(&mut self, part: Part, opening: &[u8], write: impl FnOnce(&mut Self)) {
        self.out.extend_from_slice(opening);
        let start = self.out.len();
        write(self);
        self.parts.set(part, start..self.out.len());
    }

    fn finish(&mut self, number: ControlNumber, heading: &Heading, version: u32) -> Event {
        self.out.push(b'}');
        let body = self.out.as_slice().into();
        self.out.clear();
        self.out.shrink_to(KEPT_CAPACITY);
        Event {
            number,
            committed_at: self.committed_at,
            kind: heading.kind,
            name: heading.name.clone(),
            category: heading.category.clone(),
            version,
            legal_entity: None,
            former_legal_entity: None,
            is_test: false,
            subscription: None,
            parts: std::mem::take(&mut self.parts),
            body,
        }
    }

    fn object<'a>(&mut self, layout: &Layout, row: &[Value<'_>], fields: impl Iterator<Item = &'a Field>) {
        self.out.push(b'{');
        for field in fields.filter(|field| row[field.column] != Value::Unsent) {
            self.out.extend_from_slice(&field.label);
            if !value::write_column(&mut self.out, &layout.columns[field.column].1, row[field.column]) {
                self.malformed.push(field.column);
            }
            self.out.push(b',');
        }
        self.close(b'}');
    }

    fn masks<'a>(&mut self, masked: impl Iterator<Item = (&'a Field, Mask)>) {
        self.out.push(b'{');
        for (field, mask) in masked {
            self.out.extend_from_slice(&field.label);
            write_json_string(&mut self.out, mask.word());
            self.out.push(b',');
        }
        self.close(b'}');
    }

    fn names<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        self.out.push(b'[');
        for name in names {
            write_json_string(&mut self.out, name);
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
        write_json_string(out, text);
    }
}
