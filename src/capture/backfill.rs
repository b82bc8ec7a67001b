//! Joins a table's existing rows to the stream.
//!
//! Invariant: a row is emitted at its chunk's mark with the values that it has at that point in the stream.
//!
//! A chunk is read before its mark commits, so it holds nothing from after the mark. It may lack what came before:
//! the changes of transactions that its snapshot could not see. So a run notes the last change to each key, and
//! forgets it once a snapshot sees it. A row with a note is emitted as the note has it; if the note's values were
//! too many to keep, the chunk is cut there and a new run reads on. What was decoded before the run began is not
//! noted, so whoever reads must first wait until those transactions are visible.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::documents;
use super::entities::Entities;
use super::table::Table;
use crate::model::{Captured, ControlNumber, Emitted, Oid, Operation, Progress, Value, lossy};
use crate::postgres::{Error, Result};
use crate::store::{Backfill, Description, Snapshot};
use crate::view::{Change, Entity, Renderer};
use crate::wal::TextRow;
use crate::wal::charset::Charset;
use crate::wal::pgoutput::Row;

const MOST_VALUE_BYTES: usize = 4 << 20;
const MOST_NOTES: usize = 50_000;

/// From whoever reads a table. Each is made before the transaction that it concerns commits.
pub enum Offer {
    Start(u64, Box<Run>),
    Chunk(u64, Box<Chunk>),
    End(u64),
}

#[derive(serde::Deserialize)]
pub struct Chunk {
    pub cursor: String,
    /// That of its mark.
    transaction: u32,
    snapshot: Snapshot,
    table: Oid,
    pub columns: Vec<(String, Oid)>,
    description: Description,
    pub most_rows: usize,
    /// For a view, whose rows are then one record each.
    pub page: Option<Page>,
    #[serde(skip)]
    pub rows: Vec<TextRow>,
    #[serde(skip)]
    pub is_last: bool,
}

#[derive(serde::Deserialize)]
pub struct Page {
    /// The last key that was looked up, unless there are no more. It need not have a document.
    pub ends_at: Option<Vec<String>>,
    /// More documents were read than fit.
    pub is_cut: bool,
    /// Some key could not be read, so no mirror may delete the rows that it is not sent.
    has_failed: bool,
}

impl Chunk {
    /// Where to go on once this many rows are dealt with, in the form of `Progress::after`.
    pub fn key_after(&self, rows: usize, key: &[String]) -> Result<Option<Vec<String>>> {
        match &self.page {
            Some(page) => Ok(page.ends_at.clone()),
            None => self.rows[..rows].last().map(|row| self.key_of(row, key)).transpose(),
        }
    }

    fn key_of(&self, row: &TextRow, key: &[String]) -> Result<Vec<String>> {
        let values = row.values()?;
        let hex = |name: &String| match *values.get(self.columns.iter().position(|column| column.0 == *name)?)? {
            Value::Text(text) => Some(hex::encode(text)),
            _ => None,
        };
        key.iter().map(hex).collect::<Option<_>>().ok_or_else(|| Error::Protocol("a row lacks its key".into()))
    }
}

/// `None` for a value that no noted change has sent, and that the chunk therefore has right.
type Values = Vec<Option<Option<Box<[u8]>>>>;

enum Note {
    Deleted,
    Row(Values),
    Unknown,
}

pub struct Run {
    job: Arc<Backfill>,
    progress: Progress,
    pub table: Oid,
    key: Vec<String>,
    /// No later snapshot sees less.
    seen: Snapshot,
    notes: HashMap<Box<[u8]>, (u32, Note)>,
    value_bytes: usize,
    chunks: VecDeque<Chunk>,
    is_over: bool,
}

impl Run {
    pub fn new(job: Arc<Backfill>, progress: Progress, table: Oid, key: Vec<String>, seen: Snapshot) -> Self {
        let (notes, value_bytes, chunks, is_over) = Default::default();
        Self { job, progress, table, key, seen, notes, value_bytes, chunks, is_over }
    }

    pub(super) fn expect(&mut self, chunk: Chunk) {
        self.chunks.push_back(chunk);
    }

    pub(super) fn end(&mut self) {
        (self.is_over, self.notes) = (true, HashMap::new());
    }

    /// The table's shape has changed.
    pub(super) fn forget_values(&mut self) {
        self.notes.values_mut().for_each(|(_, note)| *note = Note::Unknown);
    }

    fn key(&self, change: &Change<'_>, row: &[Value<'_>]) -> Option<Box<[u8]>> {
        let text =
            |name: &String| if let Value::Text(text) = row[change.layout.position(name)?] { Some(text) } else { None };
        Some(self.key.iter().map(text).collect::<Option<Vec<_>>>()?.join(&0).into())
    }

    pub(super) fn note(&mut self, transaction: u32, number: ControlNumber, change: &Change<'_>) {
        if self.is_over || self.seen.sees_recent(transaction) {
            return;
        }
        // A row that the first chunk misses comes only as this change, before the chunk's mark.
        self.progress.first_number.get_or_insert(number);
        let [old, new] = [&change.old, &change.new].map(|row| row.as_deref().map(|row| self.key(change, row)));
        if old == Some(None) || new == Some(None) || self.notes.len() > MOST_NOTES {
            return self.end();
        }
        let has_moved = old.is_some() && old != new;
        if let Some(key) = old.flatten().filter(|_| has_moved) {
            // Under a deferrable key, another row may have moved in already.
            let is_doubtful = self.notes.get(&key).is_some_and(|(earlier, _)| *earlier == transaction);
            self.notes.insert(key, (transaction, if is_doubtful { Note::Unknown } else { Note::Deleted }));
        }
        let (Some(key), Some(row)) = (new.flatten(), change.new.as_deref()) else { return };
        let mut values = match self.notes.remove(&key) {
            Some((_, Note::Row(values))) if !has_moved => Some(values),
            Some(_) if row.contains(&Value::Unsent) => None,
            _ if row.contains(&Value::Unsent) && (has_moved || change.operation == Operation::Insert) => None,
            _ => Some(vec![None; row.len()]),
        };
        self.value_bytes -= values.as_ref().map_or(0, weight);
        for (kept, value) in values.iter_mut().flatten().zip(row) {
            match value {
                Value::Text(text) => *kept = Some(Some((*text).into())),
                Value::Null => *kept = Some(None),
                Value::Unsent => {}
            }
        }
        let values = values.filter(|values| self.value_bytes + weight(values) <= MOST_VALUE_BYTES);
        self.value_bytes += values.as_ref().map_or(0, weight);
        self.notes.insert(key, (transaction, values.map_or(Note::Unknown, Note::Row)));
    }

    /// Emits the chunk that `transaction` marks, if it is this run's. Its numbers follow `mark.number`.
    pub(super) fn emit(&mut self, run: u64, mark: &mut Watermark<'_>, out: &mut Captured) -> Result<()> {
        let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.transaction == mark.transaction) else {
            return Ok(());
        };
        self.notes.retain(|_, (transaction, _)| !chunk.snapshot.sees_recent(*transaction));
        self.value_bytes =
            self.notes.values().map(|(_, note)| if let Note::Row(values) = note { weight(values) } else { 0 }).sum();
        let first_event = out.events.len();
        let entity = mark.entities.of_table(self.table).filter(|entity| entity.sends_rows_to(self.job.scope.lane));
        let taken = match entity.filter(|_| !self.is_over && chunk.table == self.table) {
            Some(entity) => Some((entity, self.emit_rows(&chunk, entity, mark, out)?)),
            None => None,
        };
        self.progress.events += (out.events.len() - first_event) as u64;
        self.progress.filtered |= entity.is_some_and(|entity| entity.filters(&self.job.scope));
        self.progress.filtered |= chunk.page.as_ref().is_some_and(|page| page.has_failed);
        self.progress.first_number.get_or_insert(mark.number);
        if let Some((_, rows)) = taken {
            if let Some(after) = chunk.key_after(rows, &self.key)? {
                self.progress.after = after;
            }
            self.progress.rows_read += rows as u64;
        }
        match taken.filter(|(_, rows)| *rows == chunk.rows.len()) {
            Some((entity, rows)) if chunk.is_last => {
                self.progress.done = true;
                out.events.push(entity.backfilled(mark.nth(rows), &self.job.scope, &self.progress, mark.renderer));
            }
            Some(_) => {}
            None => self.end(),
        }
        let in_lane = out.events[first_event..].iter().rfind(|routed| routed.defect.is_none());
        self.progress.through = in_lane.map_or(self.progress.through, |routed| routed.event.number);
        out.chunks.push(Emitted { run, progress: self.progress.clone(), is_cut: self.is_over });
        self.seen = chunk.snapshot;
        Ok(())
    }

    /// Returns how many rows it has dealt with.
    fn emit_rows(&self, chunk: &Chunk, entity: &Entity, mark: &mut Watermark<'_>, out: &mut Captured) -> Result<usize> {
        let table = Table::of_query(&entity.routing, &chunk.columns, &self.key, &chunk.description);
        let notes_fit =
            entity.routing.tables().any(|oid| mark.tables.get(&oid).is_some_and(|it| it.has_columns_of(&table)));

        for (index, text) in chunk.rows.iter().enumerate() {
            let mut converted = Vec::new();
            let mut row = Row {
                table: chunk.table,
                operation: Operation::Insert,
                old: None,
                old_is_full: false,
                new: Some(text.values()?),
            };
            if mark.charset.converts() {
                mark.charset.convert(&mut row, &mut converted);
            }
            let (record, fields);
            if let (Some(_), Some(&[Value::Text(text)])) = (&chunk.page, row.new.as_deref()) {
                record = lossy(text);
                (fields, _) = documents::record(&record)?;
                row.new = Some(documents::values(&fields));
            }
            let mut change =
                table.change(&row).ok_or_else(|| Error::Protocol("a row does not match its chunk".into()))?;
            let key = change.new.as_deref().filter(|_| !self.notes.is_empty()).and_then(|row| self.key(&change, row));
            match key.and_then(|key| self.notes.get(&key)) {
                None => {}
                Some((_, Note::Deleted)) => continue,
                Some((_, Note::Row(values))) if notes_fit => {
                    for (value, noted) in change.new.iter_mut().flat_map(|row| row.to_mut()).zip(values) {
                        noted.iter().for_each(|noted| *value = noted.as_deref().map_or(Value::Null, Value::Text));
                    }
                }
                Some(_) => return Ok(index),
            }
            out.events.extend(entity.read(mark.nth(index), &self.job.scope, &change, mark.renderer));
        }
        Ok(chunk.rows.len())
    }
}

fn weight(values: &Values) -> usize {
    values.iter().flatten().map(|value| 48 + value.as_ref().map_or(0, |text| text.len())).sum()
}

/// The stream's state at a chunk's mark.
pub(super) struct Watermark<'a> {
    pub transaction: u32,
    pub number: ControlNumber,
    pub entities: &'a Entities,
    pub tables: &'a HashMap<Oid, Table>,
    pub charset: &'a Charset,
    pub renderer: &'a mut Renderer,
}

impl Watermark<'_> {
    fn nth(&self, index: usize) -> ControlNumber {
        ControlNumber(self.number.0 + 1 + index as i64)
    }
}
