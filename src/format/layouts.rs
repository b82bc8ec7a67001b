//! An event's fields and their types, as far as formats go by them. Its entity and its version name them.

use std::collections::HashMap;

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};

use crate::model::{EntityId, Event, Kind};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Field {
    pub name: String,
    /// PostgreSQL's short name for its base type, or its elements'. Empty if that is neither a scalar nor a range.
    pub type_name: String,
    pub is_array: bool,
    /// PostgreSQL's `typmod`.
    pub modifier: Option<i32>,
    /// If it is an enum.
    pub labels: Option<Vec<String>>,
    pub is_required: bool,
    pub is_generated: bool,
    /// As SQL.
    pub default: Option<String>,
}

impl Field {
    pub fn is_timestamp(&self) -> bool {
        !self.is_array && matches!(&*self.type_name, "timestamp" | "timestamptz")
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Layout {
    entity_id: EntityId,
    /// Empty for a table, whose events share their versions.
    event: String,
    version: u32,
    pub database: String,
    pub schema: String,
    pub table: String,
    #[serde(deserialize_with = "by_name")]
    pub fields: IndexMap<String, Field>,
}

/// They come as a list, because `jsonb` keeps no order.
fn by_name<'a, D: Deserializer<'a>>(list: D) -> Result<IndexMap<String, Field>, D::Error> {
    Ok(Vec::<Field>::deserialize(list)?.into_iter().map(|field| (field.name.clone(), field)).collect())
}

#[derive(Debug, Default, Deserialize)]
#[serde(from = "Vec<Layout>")]
pub struct Layouts(HashMap<(EntityId, u32), Vec<Layout>>);

impl From<Vec<Layout>> for Layouts {
    fn from(all: Vec<Layout>) -> Self {
        let mut layouts = Self::default();
        for layout in all {
            layouts.0.entry((layout.entity_id, layout.version)).or_default().push(layout);
        }
        layouts
    }
}

impl Layouts {
    pub fn of(&self, entity_id: EntityId, event: &Event) -> Option<&Layout> {
        let name = match event.kind {
            Kind::Business => event.word(),
            kind if kind.shows_a_row() || kind == Kind::Truncated => "",
            _ => return None,
        };
        self.0.get(&(entity_id, event.version))?.iter().find(|layout| layout.event == name)
    }
}
