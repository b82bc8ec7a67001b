//! A stored row's event, taken apart so that it can be rendered again.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::{Context, Event, Kind, Mask, Operation, Part, Value};
use crate::view::value::Shape;
use crate::view::{Change, Heading, Layout, Projection, Renderer};

pub type Row<'a> = IndexMap<String, &'a RawValue>;

#[derive(Deserialize)]
pub struct Values<'a> {
    #[serde(borrow, default)]
    pub key: Row<'a>,
    #[serde(borrow)]
    pub old_key: Option<Row<'a>>,
    #[serde(borrow, default)]
    pub data: Row<'a>,
    #[serde(borrow)]
    pub before: Option<Row<'a>>,
    #[serde(default)]
    pub unavailable: Vec<String>,
    #[serde(default)]
    pub malformed: Vec<String>,
    #[serde(default)]
    pub masked: HashMap<String, Mask>,
    #[serde(default)]
    pub still_exists: bool,
    pub coalesced: Option<u64>,
    acting_user: Option<String>,
    chain_depth: Option<u32>,
}

pub struct Body<'a> {
    event: &'a Event,
    pub values: Values<'a>,
}

impl<'a> std::ops::Deref for Body<'a> {
    type Target = Values<'a>;

    fn deref(&self) -> &Values<'a> {
        &self.values
    }
}

impl<'a> Body<'a> {
    pub fn of(event: &'a Event) -> serde_json::Result<Self> {
        Ok(Self { event, values: serde_json::from_slice(&event.body)? })
    }

    /// Its fields, in the order of its layout's columns.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.data.keys().chain(&self.unavailable)
    }

    /// The values are JSON already. One more column, which no version shows, holds the legal entity.
    pub fn layout(&self, columns: impl Iterator<Item = String>, hidden: &[String]) -> Layout {
        let json = Arc::new(Shape::Json);
        let shape = |name| self.masked.get(name).map_or_else(|| json.clone(), |&mask| Shape::WasMasked(mask).into());
        let columns: Vec<_> = columns.zip(self.names().map(shape)).chain([(String::new(), json.clone())]).collect();
        let fields = self.names().enumerate().filter(|(_, name)| !hidden.contains(name));
        let key: Vec<_> = self.key.keys().filter_map(|name| self.data.get_index_of(name)).collect();
        Layout {
            current: Projection::new(self.event.version, fields.map(|(index, name)| (index, &**name)).collect(), &key),
            pinned: Vec::new(),
            legal_entity: Some(Some(columns.len() - 1)),
            pads_legal_entity: false,
            skips_unchanged: false,
            columns,
            warned_of_bad_text: Cell::new(true),
        }
    }

    pub fn change<'b>(&'b self, layout: &'b Layout, [former, owner]: [Value<'b>; 2]) -> Change<'b> {
        let row = |row: &'b Row<'a>, owner| {
            let value = |name| match row.get(name).map(|json| json.get()) {
                None => Value::Unsent,
                Some("null") => Value::Null,
                Some(json) => Value::Text(json.as_bytes()),
            };
            self.names().map(value).chain([owner]).collect::<Cow<'_, [_]>>()
        };
        let data = Some(row(&self.data, owner));
        let (operation, old, new) = match self.event.kind {
            Kind::Deleted => (Operation::Delete, data, None),
            Kind::Updated => {
                let old = self.before.as_ref().or(self.old_key.as_ref()).unwrap_or(&self.key);
                (Operation::Update, Some(row(old, former)), data)
            }
            _ => (Operation::Insert, None, data),
        };
        let key_was_taken = self.old_key.is_none() && self.has_left_key();
        Change { layout, operation, old, old_is_full: self.before.is_some(), new, key_was_taken }
    }

    pub fn has_left_key(&self) -> bool {
        let has_moved = |before: &Row<'_>| {
            self.key.iter().any(|(name, json)| before.get(name).is_some_and(|old| old.get() != json.get()))
        };
        self.old_key.is_some() || self.before.as_ref().is_some_and(has_moved)
    }

    pub fn heading(&self, kind: Kind) -> Heading {
        let source = self.event.text(Part::Source).unwrap_or_default();
        Heading::new(self.event.entity(), kind.word(), self.event.category.clone(), &source)
    }

    pub fn renderer(&self) -> Renderer {
        let context = Context {
            correlation_id: self.event.text(Part::CorrelationId).map(Cow::into_owned),
            acting_user: self.acting_user.clone(),
            chain_depth: self.chain_depth,
        };
        let malformed = self.malformed.iter().filter_map(|name| self.data.get_index_of(name));
        let mut renderer = Renderer::like(self.event, context, malformed.collect());
        renderer.coalesced = self.coalesced;
        renderer
    }
}
