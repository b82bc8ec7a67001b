//! The rows that a table without a key has when it joins a pattern. `sql/internal/pattern_tables.sql` puts them in the
//! stream, while no other change to the table can come between.

use serde::Deserialize;

use super::table::Table;
use super::{Capture, documents, protocol};
use crate::model::{Captured, Oid, Operation};
use crate::postgres::Result;
use crate::store::Description;
use crate::view::Scope;
use crate::wal::pgoutput::Row;

#[derive(Deserialize)]
struct Head {
    #[serde(flatten)]
    scope: Scope,
    /// The endpoint may have rows from an earlier time.
    truncates: bool,
    columns: Vec<(String, Oid)>,
    description: Description,
}

impl Capture {
    pub(super) fn existing_rows(&mut self, head: &str, mut records: &str, out: &mut Captured) -> Result<()> {
        let Head { scope, truncates, columns, description } = serde_json::from_str(head)?;
        let Some(entity) = self.entities.get(scope.lane.entity_id).filter(|_| self.follows_routing) else {
            return Ok(());
        };
        if truncates {
            entity.truncate(self.position.control_number, &mut self.renderer, &mut self.rendered);
            self.rendered.retain(|routed| routed.lane == scope.lane);
            return Ok(());
        }
        let table = Table::of_query(&entity.routing, &columns, &description.key, &description);
        while !records.is_empty() {
            let fields;
            (fields, records) = documents::record(records)?;
            let new = Some(documents::values(&fields));
            let row = Row { table: 0, operation: Operation::Insert, old: None, old_is_full: false, new };
            let change = table.change(&row).ok_or_else(|| protocol("a row does not match its columns"))?;
            self.renderer.set_index(Some(self.indexer.likely_index()));
            let event = entity.read(self.position.take_number(), &scope, &change, &mut self.renderer);
            self.indexer.admit(event.into_iter(), &mut out.events);
        }
        Ok(())
    }
}
