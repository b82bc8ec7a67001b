//! A row's change, and the columns that it has.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use super::projection::Projection;
use super::value::{Shape, write_column};
use crate::model::{Kind, Operation, Value, json_text};

/// A table's columns at one point in the stream, and how each version in use shows them.
pub struct Layout {
    pub columns: Vec<(String, Arc<Shape>)>,
    pub current: Projection,
    pub pinned: Vec<(u32, Projection)>,
    /// `Some(None)` if the entity has a legal entity column and the table does not.
    pub legal_entity: Option<Option<usize>>,
    /// That column is a `character(n)`, whose padding is no part of the name.
    pub pads_legal_entity: bool,
    pub skips_unchanged: bool,
    pub warned_of_bad_text: Cell<bool>,
}

impl Layout {
    pub fn projection(&self, pin: Option<u32>) -> &Projection {
        let pinned = self.pinned.iter().find(|(version, _)| Some(*version) == pin);
        pinned.map_or(&self.current, |(_, projection)| projection)
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.0 == name)
    }
}

/// Whatever PostgreSQL did not send is `Value::Unsent`.
pub struct Change<'a> {
    pub layout: &'a Layout,
    pub operation: Operation,
    pub old: Option<Cow<'a, [Value<'a>]>>,
    pub old_is_full: bool,
    pub new: Option<Cow<'a, [Value<'a>]>>,
    /// Under a deferrable key: the old row's key is another row's by now.
    pub key_was_taken: bool,
}

impl Change<'_> {
    /// The row that an event of this kind shows.
    pub fn row(&self, kind: Kind) -> &[Value<'_>] {
        if kind == Kind::Deleted { &self.old } else { &self.new }.as_deref().unwrap_or_default()
    }

    /// A column's value as the event would show it without a mask, if it was sent.
    pub fn json(&self, kind: Kind, name: &str) -> Option<String> {
        let (column, mut json) = (self.layout.position(name)?, Vec::new());
        let value = *self.row(kind).get(column).filter(|&&value| value != Value::Unsent)?;
        write_column(&mut json, self.layout.columns[column].1.unmasked()?, value);
        String::from_utf8(json).ok()
    }

    /// Each of its key's values behind a separator, as the text that the event would show. `None` if it has no key.
    pub fn write_key(&self, kind: Kind, separator: u8, out: &mut Vec<u8>) -> Option<()> {
        for column in self.key_columns() {
            let value = *self.row(kind).get(column).filter(|&&value| value != Value::Unsent)?;
            out.push(separator);
            let start = out.len();
            write_column(out, &self.layout.columns[column].1, value);
            if out.get(start) == Some(&b'"') {
                let text = json_text(str::from_utf8(&out[start..]).ok()?)?.into_owned();
                out.splice(start.., text.into_bytes());
            }
        }
        self.key_columns().next().map(drop)
    }

    pub fn has_another_key(&self) -> bool {
        self.key_columns().any(|column| self.has_changed(column) == Some(true))
    }

    fn key_columns(&self) -> impl Iterator<Item = usize> {
        let Projection { key, fields, .. } = &self.layout.current;
        key.iter().map(|&index| fields[index].column)
    }

    /// `None` without the column's old value.
    pub fn has_changed(&self, column: usize) -> Option<bool> {
        let (old, new) = (self.old.as_ref()?[column], self.new.as_ref()?[column]);
        (self.old_is_full || ![old, new].contains(&Value::Unsent)).then(|| old != new)
    }

    /// Of one of its rows: `Null` if that belongs to no legal entity, `Unsent` if that cannot be told.
    pub fn legal_entity<'a>(&self, row: &[Value<'a>]) -> Value<'a> {
        match self.layout.legal_entity.map_or(Value::Null, |column| column.map_or(Value::Unsent, |index| row[index])) {
            Value::Text(name) if self.layout.pads_legal_entity => {
                Value::Text(&name[..name.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)])
            }
            owner => owner,
        }
    }
}
