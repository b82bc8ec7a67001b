//! A table's columns at one point in the stream, and what a row really says about each of them.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;

use crate::model::{Column, Micros, Oid, Routing, SECOND, TypeKind, Value};
use crate::store::Description;
use crate::view::value::{Shape, Shapes};
use crate::view::{Change, Layout, Projection};
use crate::wal::pgoutput::{Relation, Row};

const BPCHAR: Oid = 1042;
/// Commit times are a little out of order. By more than this, the clock has stepped back.
const DISORDER: Micros = SECOND;

#[derive(Default)]
pub struct Table {
    relation: Relation,
    /// For a table that inherits from an entity's: where it has that one's columns, which are all that it shows.
    inherited: Option<Vec<usize>>,
    layout: Option<Layout>,
    /// The commit times that `layout` holds for. A composite type can change without the table being described again.
    trusted: Range<Micros>,
    /// The identity columns of partitions that lack REPLICA IDENTITY FULL. Their old rows claim to be
    /// as full as their root's, with NULL in every other column.
    weak_partitions: HashMap<Oid, Vec<String>>,
}

/// Whatever PostgreSQL did not send is `Value::Unsent`.
pub struct Values<'a> {
    pub old: Option<Cow<'a, [Value<'a>]>>,
    pub old_is_full: bool,
    pub new: Option<Cow<'a, [Value<'a>]>>,
}

impl Table {
    /// For rows that a query gave.
    pub fn of_query(routing: &Routing, columns: &[(String, Oid)], key: &[String], description: &Description) -> Self {
        let column = |(name, type_oid): &(String, Oid)| Column {
            name: name.clone(),
            type_oid: *type_oid,
            in_identity: key.contains(name),
        };
        let (oid, columns) = (routing.table.unwrap_or_default(), columns.iter().map(column).collect());
        let mut table = Self { relation: Relation { oid, full_identity: false, columns }, ..Self::default() };
        table.describe(routing, description, 0);
        table
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        position(&self.relation.columns, name)
    }

    /// A table that flags every column may have a partition with a lesser identity.
    pub fn is_in_identity(&self, column: usize) -> bool {
        !self.relation.full_identity && self.relation.columns[column].in_identity
    }

    /// Returns whether the shape is another.
    pub fn reshape(&mut self, relation: Relation) -> bool {
        let is_another = relation != self.relation;
        if is_another {
            (self.relation, self.layout, self.inherited) = (relation, None, None);
        }
        is_another
    }

    pub fn has_columns_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|table| table.shown(&table.relation.columns));
        own.iter().map(|it| (&it.name, it.type_oid)).eq(others.iter().map(|it| (&it.name, it.type_oid)))
    }

    pub fn forget_description(&mut self) {
        self.layout = None;
    }

    pub fn note_partition(&mut self, partition: &Self) {
        let Relation { oid, full_identity, columns } = &partition.relation;
        let identity = columns.iter().filter(|column| column.in_identity).map(|column| column.name.clone());
        match full_identity {
            true => self.weak_partitions.remove(oid),
            false => self.weak_partitions.insert(*oid, identity.collect()),
        };
    }

    pub fn needs_description(&self, committed_at: Micros) -> bool {
        self.layout.is_none() || !self.trusted.contains(&committed_at)
    }

    pub fn type_oids(&self) -> Vec<Oid> {
        self.relation.columns.iter().map(|column| column.type_oid).collect()
    }

    pub fn describe(&mut self, routing: &Routing, description: &Description, committed_at: Micros) {
        let is_inheritor = routing.inheritors.contains(&self.relation.oid);
        let known = routing.columns.iter().filter_map(|known| position(&self.relation.columns, &known.name));
        self.inherited = is_inheritor.then(|| known.collect());
        let columns = &*self.shown(&self.relation.columns);
        let mut shapes = Shapes::new(&description.types, routing.numbers_as_strings);
        let key = self.key(columns, [&routing.key, &description.key]);
        let current = Projection::following(routing, columns, &key);
        let legal_entity = routing.legal_entity_column.as_ref().map(|name| position(columns, name));
        let base =
            |oid: &Oid| if let Some(&TypeKind::Domain(base)) = description.types.get(oid) { Some(base) } else { None };
        let legal_entity_type = legal_entity.flatten().map(|index| columns[index].type_oid);
        let mut shape_of = |column: &Column| match (routing.mask_of(&column.name), shapes.of(column.type_oid)) {
            (Some(mask), shape) => Shape::Masked(mask, shape).into(),
            (None, shape) => shape,
        };
        let layout = Layout {
            columns: columns.iter().map(|column| (column.name.clone(), shape_of(column))).collect(),
            pinned: routing.pinned.iter().map(|pinned| (pinned.version, current.pinned(pinned, columns))).collect(),
            current,
            legal_entity,
            pads_legal_entity: std::iter::successors(legal_entity_type, base).any(|oid| oid == BPCHAR),
            skips_unchanged: routing.skip_unchanged,
            warned_of_bad_text: Cell::new(false),
        };
        self.layout = Some(layout);
        let as_of = description.as_of.filter(|_| shapes.met_composite);
        let around = |as_of: Micros| committed_at.saturating_sub(DISORDER)..as_of.max(committed_at).saturating_add(1);
        self.trusted = as_of.map_or(Micros::MIN..Micros::MAX, around);
    }

    fn shown<'a, T: Clone>(&self, all: impl Into<Cow<'a, [T]>>) -> Cow<'a, [T]> {
        let all = all.into();
        match &self.inherited {
            Some(places) => places.iter().map(|&place| all[place].clone()).collect(),
            None => all,
        }
    }

    /// Under a full identity the stream flags every column, so the key's names come from the routing;
    /// or from the catalogs, if one was renamed and the routing has not caught up.
    fn key(&self, columns: &[Column], candidates: [&Vec<String>; 2]) -> Vec<usize> {
        let full_identity = self.relation.full_identity;
        let identity: Vec<_> = (0..columns.len()).filter(|&index| columns[index].in_identity).collect();
        let in_old_rows = |key: &Vec<usize>| identity.is_empty() || key.iter().all(|index| identity.contains(index));
        let mut present =
            candidates.into_iter().filter_map(|names| names.iter().map(|name| position(columns, name)).collect());
        let named = present.find(in_old_rows).filter(|key| !key.is_empty() || full_identity);
        named.unwrap_or(if full_identity { Vec::new() } else { identity })
    }

    pub fn change<'a>(&'a self, row: &'a Row<'a>) -> Option<Change<'a>> {
        let (layout, Values { old, old_is_full, new }) = (self.layout.as_ref()?, self.values(row)?);
        let [old, new] = [old, new].map(|row| row.map(|values| self.shown(values)));
        let operation = row.operation;
        Some(within_size_limit(Change { layout, operation, old, old_is_full, new, key_was_taken: false }))
    }

    /// `None` if the row is of another shape.
    pub fn values<'a>(&self, row: &'a Row<'a>) -> Option<Values<'a>> {
        if [&row.old, &row.new].into_iter().flatten().any(|values| values.len() != self.relation.columns.len()) {
            return None;
        }
        let old_is_full = row.old_is_full && !row.old.as_deref().is_some_and(|old| self.may_be_key_only(old));
        let old = row.old.as_deref().map(|old| match old_is_full {
            true => Cow::Borrowed(old),
            // Identity columns are never null, so every NULL here is padding.
            false => old.iter().map(|&value| if value == Value::Null { Value::Unsent } else { value }).collect(),
        });
        let new = row.new.as_deref().map(|new| match &old {
            Some(old) if new.contains(&Value::Unsent) => {
                new.iter().zip(old.iter()).map(|(&new, &old)| if new == Value::Unsent { old } else { new }).collect()
            }
            _ => Cow::Borrowed(new),
        });
        Some(Values { old, old_is_full, new })
    }

    fn may_be_key_only(&self, old: &[Value<'_>]) -> bool {
        old.contains(&Value::Null)
            && self.weak_partitions.values().any(|identity| {
                self.relation
                    .columns
                    .iter()
                    .zip(old)
                    .all(|(column, value)| *value == Value::Null || identity.contains(&column.name))
            })
    }
}

fn position(columns: &[Column], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.name == name)
}

/// An event must fit one PostgreSQL value even if escaping makes it six times larger.
fn within_size_limit(mut change: Change<'_>) -> Change<'_> {
    const MOST_BYTES: usize = 128 << 20;
    const KEPT_VALUE_BYTES: usize = 32 << 10;
    let size = |value: &Value<'_>| if let Value::Text(text) = value { text.len() } else { 0 };
    let bytes: usize = [&change.old, &change.new].into_iter().flatten().flat_map(|row| row.iter()).map(size).sum();
    if bytes > MOST_BYTES {
        let values = [&mut change.old, &mut change.new].into_iter().flatten().flat_map(|row| row.to_mut());
        values.filter(|value| size(value) > KEPT_VALUE_BYTES).for_each(|value| *value = Value::Unsent);
        change.old_is_full = false;
    }
    change
}
