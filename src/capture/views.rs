//! Capture's part in entities that span tables: changes to their tables become marks, and their documents events.

use std::sync::Arc;

use super::documents::{self, Address};
use super::{Capture, marking, protocol};
use crate::model::{Captured, Cause, DirtyMark, Oid, ReadingId, Turn};
use crate::postgres::Result;
use crate::wal::pgoutput::Row;

impl Capture {
    /// Without a row, the table was truncated.
    pub(super) fn mark_views(&mut self, table: Oid, row: Option<&Row<'_>>, out: &mut Captured) -> Result<()> {
        for (reading_id, source) in self.entities.views_of(table).filter(|_| !self.suppression.is_for_all) {
            let starts = match row {
                None => vec![marking::everything()],
                Some(row) => {
                    let described = self.tables.get(&table).and_then(|table| Some((table, table.values(row)?)));
                    let (table, values) =
                        described.ok_or_else(|| protocol("a row does not match its table's description"))?;
                    marking::starts(source, table, row.operation, &values)
                }
            };
            for (way, values, is_new) in starts {
                let cause = self.cause.get_or_insert_with(|| {
                    Arc::new(Cause {
                        transaction: self.transaction.unwrap_or_default(),
                        context: self.renderer.context.clone(),
                        suppressed_for: self.suppression.endpoints.clone(),
                    })
                });
                let (number, cause) = (self.position.control_number, cause.clone());
                out.dirty.push(DirtyMark { reading_id, way, values, is_new, number, cause });
            }
        }
        Ok(())
    }

    pub(super) fn documents(&mut self, head: &str, documents: &str, out: &mut Captured) -> Result<()> {
        let Address { entity_id, reading_id } = serde_json::from_str(head)?;
        let entity = self.entities.get(entity_id).filter(|entity| entity.routing.reading_id == Some(reading_id));
        let Some(entity) = entity else { return Ok(()) };
        let first = out.events.len();
        documents::emit(entity, (head, documents), &mut self.position, &mut self.renderer, &mut self.tracer, out)?;
        entity.lanes().for_each(|lane| _ = self.turn.entry(lane).or_default());
        let in_lanes = out.events[first..].iter().filter(|routed| routed.defect.is_none());
        self.turn.extend(in_lanes.map(|routed| (routed.lane, routed.event.number)));
        Ok(())
    }

    pub(super) fn end_turn(&mut self, reading_id: ReadingId, out: &mut Captured) {
        out.turns.push(Turn { reading_id, lanes: self.turn.drain().collect() });
    }
}
