//! Turns decoded changes into numbered, routed, rendered events.
//!
//! Invariant: the output depends only on the starting boundary, the routings as of that boundary, and the
//! messages. Every change takes a number whether or not it is routed, and routing changes arrive as messages,
//! so reading again gives each change the same number and the same endpoints. The one exception is a backfill's chunk,
//! for which reading again reserves the same numbers and emits nothing.

mod backfill;
mod documents;
mod entities;
mod error;
mod indexer;
mod keyless;
mod marking;
mod reader;
mod table;
mod take_over;
mod taken_keys;
mod tracer;
mod views;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

pub use backfill::{Chunk, Offer, Run};
pub use error::ReadError;
pub use indexer::Indexer;
pub use reader::Reader;

use self::backfill::Watermark;
use self::entities::Entities;
use self::table::Table;
use self::take_over::Request;
use self::taken_keys::TakenKeys;
use self::tracer::{RenderedChange, Tracer};
use crate::model::{
    Alteration, Boundary, Captured, Cause, ControlNumber, EndpointId, EntityId, ErasureId, ErasurePlace, Kind, LaneId,
    Lsn, Mask, Oid, PrivateTables, Raised, Route, Routed, Routing, Transaction, Value, lossy,
};
use crate::postgres::{Error, Result};
use crate::store::Description;
use crate::view::mask::{self, NoSecret};
use crate::view::{Heading, Renderer};
use crate::wal::POSTGRES_EPOCH;
use crate::wal::charset::Charset;
use crate::wal::pgoutput::{Message, Row};

/// While nothing is decoded the checkpoint follows the server only in steps of this size,
/// or the WAL of each save would cause the next.
const IDLE_STEP: u64 = 16 * 1024 * 1024;

/// The endpoints that a transaction's later changes are kept from.
#[derive(Default)]
struct Suppression {
    is_for_all: bool,
    endpoints: BTreeSet<EndpointId>,
}

impl Suppression {
    fn covers(&self, endpoint_id: EndpointId) -> bool {
        self.is_for_all || self.endpoints.contains(&endpoint_id)
    }
}

pub struct Capture {
    /// `lsn` is the last boundary's; the other fields run ahead of it inside a transaction.
    position: Boundary,
    private_tables: PrivateTables,
    entities: Entities,
    /// Those whose table was truncated, with its partitions, since it was last altered.
    truncated: HashSet<EntityId>,
    /// False for a tail, whose routing is its own.
    follows_routing: bool,
    has_hashes: bool,
    tables: HashMap<Oid, Table>,
    /// A partition's shape follows its root's, and is the only sign of which partition a row is from.
    just_described: Option<Oid>,
    transaction: Option<Transaction>,
    suppression: Suppression,
    /// The events of the change at hand, which have yet to get their indexes.
    rendered: Vec<Routed>,
    indexer: Indexer,
    taken_keys: TakenKeys,
    renderer: Renderer,
    tracer: Tracer,
    backfills: HashMap<u64, Run>,
    /// Of the marks that come next, once one has been made.
    cause: Option<Arc<Cause>>,
    /// The last number in each lane of this transaction's documents.
    turn: HashMap<LaneId, ControlNumber>,
    /// This transaction's, which cover all of its changes.
    erasures: Vec<ErasureId>,
    /// Of the message at hand.
    lsn: Lsn,
    /// Its events must come before the next message's.
    take_over: Option<Request>,
}

impl Capture {
    pub fn new(start: Boundary, private_tables: PrivateTables, routings: Vec<Routing>) -> Self {
        let mut capture = Self {
            position: start,
            private_tables,
            entities: Entities::default(),
            truncated: HashSet::new(),
            follows_routing: true,
            has_hashes: false,
            tables: HashMap::new(),
            just_described: None,
            transaction: None,
            suppression: Suppression::default(),
            rendered: Vec::new(),
            indexer: Indexer::default(),
            taken_keys: TakenKeys::default(),
            renderer: Renderer::default(),
            tracer: Tracer::default(),
            backfills: HashMap::new(),
            cause: None,
            turn: HashMap::new(),
            erasures: Vec::new(),
            lsn: Lsn::default(),
            take_over: None,
        };
        routings.into_iter().for_each(|routing| capture.switch(routing));
        capture
    }

    /// Captures these events of one entity, whatever is activated.
    pub fn of_one(mut routing: Routing, events: Vec<Box<str>>, private_tables: PrivateTables) -> Self {
        routing.routes = events.into_iter().map(|event| Route { event, ..Route::default() }).collect();
        Self { follows_routing: false, ..Self::new(Boundary::default(), private_tables, vec![routing]) }
    }

    /// Has the changes after this number traced.
    pub fn trace_after(&mut self, number: Option<ControlNumber>) {
        self.tracer.after = number;
    }

    /// Fails if a routing has come that hashes a column, and that cannot be done.
    pub fn require_secret(&self) -> std::result::Result<(), NoSecret> {
        mask::require_secret(self.has_hashes && self.follows_routing)
    }

    /// The table and types that must be looked up, and given to `set_description`, before `message` is applied.
    pub fn needed_description(&self, message: &Message<'_>) -> Option<(Oid, Vec<Oid>)> {
        let Message::Row(row) = message else { return None };
        let table = self.tables.get(&row.table)?;
        let needed =
            table.needs_description(self.transaction?.committed_at) && self.entities.of_table(row.table).is_some();
        needed.then(|| (row.table, table.type_oids()))
    }

    pub fn set_description(&mut self, oid: Oid, description: &Description) {
        if let (Some(table), Some(entity), Some(transaction)) =
            (self.tables.get_mut(&oid), self.entities.of_table(oid), self.transaction)
        {
            table.describe(&entity.routing, description, transaction.committed_at);
        }
    }

    /// Only between transactions.
    pub fn accept(&mut self, offer: Offer) {
        match offer {
            Offer::Start(id, run) => drop(self.backfills.insert(id, *run)),
            Offer::Chunk(id, chunk) => drop(self.backfills.entry(id).and_modify(|run| run.expect(*chunk))),
            Offer::End(id) => drop(self.backfills.remove(&id)),
        }
    }

    pub fn apply(&mut self, message: Message<'_>, charset: &Charset, out: &mut Captured) -> Result<()> {
        match message {
            Message::Begin(mut transaction) => {
                // A commit under a replication origin that was given no time has none in the stream.
                if transaction.committed_at == POSTGRES_EPOCH {
                    transaction.committed_at = self.position.committed_at;
                }
                self.position.committed_at = transaction.committed_at;
                self.transaction = Some(transaction);
                self.end_suppression();
                self.renderer.begin(transaction);
            }
            Message::Commit { end_lsn } => {
                self.transaction = None;
                self.taken_keys.clear();
                self.turn.clear();
                let through = self.position.control_number;
                out.erasures.extend(self.erasures.drain(..).map(|id| ErasurePlace { id, through }));
                self.indexer.end(&mut out.events);
                self.reach_boundary(end_lsn, out);
            }
            Message::Relation(relation) => {
                let oid = *self.just_described.insert(relation.oid);
                if self.tables.entry(oid).or_default().reshape(relation) {
                    self.runs_over(oid).for_each(Run::forget_values);
                }
            }
            Message::Row(row) => self.row(&row, charset, out)?,
            Message::Truncate(tables) => self.truncate(&tables, out)?,
            Message::Other => {}
        }
        Ok(())
    }

    pub fn keepalive(&mut self, sent_through: Lsn, out: &mut Captured) {
        if self.transaction.is_none() && sent_through.0 >= self.position.lsn.0.saturating_add(IDLE_STEP) {
            self.reach_boundary(sent_through, out);
        }
    }

    fn reach_boundary(&mut self, lsn: Lsn, out: &mut Captured) {
        self.position.lsn = lsn;
        out.boundary = Some(self.position);
    }

    fn take_number(&mut self) -> Result<(ControlNumber, Transaction)> {
        let transaction = self.transaction.ok_or_else(|| protocol("a change came outside a transaction"))?;
        self.renderer.set_index(Some(self.indexer.likely_index()));
        Ok((self.position.take_number(), transaction))
    }

    fn emit(&mut self, out: &mut Captured) {
        self.indexer.admit(self.rendered.drain(..), &mut out.events);
    }

    fn emit_unless_suppressed(&mut self, out: &mut Captured) {
        self.rendered.retain(|routed| !self.suppression.covers(routed.lane.endpoint_id));
        self.emit(out);
    }

    fn end_suppression(&mut self) {
        self.suppression = Suppression::default();
        self.cause = None;
    }

    fn runs_over(&mut self, table: Oid) -> impl Iterator<Item = &mut Run> {
        let root = self.entities.of_table(table).and_then(|entity| entity.routing.table).unwrap_or(table);
        self.backfills.values_mut().filter(move |run| run.table == root)
    }

    /// If tables that inherit keep their rows, the daemon's check tells of the others with `altered`.
    fn truncate(&mut self, tables: &[Oid], out: &mut Captured) -> Result<()> {
        self.just_described = None;
        let all: HashSet<_> = tables.iter().collect();
        for &table in tables {
            let (number, _) = self.take_number()?;
            self.runs_over(table).for_each(Run::end);
            self.mark_views(table, None, out)?;
            if let Some(entity) = self.entities.of_table(table)
                && entity.routing.table == Some(table)
                && entity.routing.inheritors.iter().all(|inheritor| all.contains(inheritor))
            {
                self.truncated.insert(entity.routing.entity_id);
                let lsn = entity.routing.shows_lsn.then_some(self.lsn.0);
                self.renderer.with_lsn(lsn, |renderer| entity.truncate(number, renderer, &mut self.rendered));
                let rendered =
                    RenderedChange::new(entity, &self.position, &self.renderer, &self.rendered, &self.suppression);
                self.tracer.other(&rendered, Kind::Truncated.word(), None, &mut out.traced);
                self.emit_unless_suppressed(out);
            }
        }
        Ok(())
    }

    fn row(&mut self, row: &Row<'_>, charset: &Charset, out: &mut Captured) -> Result<()> {
        let (number, Transaction { id: transaction, .. }) = self.take_number()?;
        if let Some(partition) = self.just_described.take().filter(|&oid| oid != row.table)
            && let [Some(root), Some(partition)] = self.tables.get_disjoint_mut([&row.table, &partition])
        {
            root.note_partition(partition);
        }
        let PrivateTables { switches, signals } = self.private_tables;
        match row.new.as_deref().filter(|_| row.table == switches || row.table == signals) {
            // Rows from before the column `format` are in format 1.
            Some([_, _, _, format, ..]) if *format != Value::Text(b"1") => {
                Err(protocol("the WAL holds a row of rowcast's in a newer format; upgrade rowcast"))
            }
            Some([Value::Text(version), Value::Text(routing), ..]) if row.table == switches => {
                self.position.routing_version = serde_json::from_slice(version)?;
                if self.follows_routing {
                    self.switch(serde_json::from_str(&lossy(routing))?);
                }
                Ok(())
            }
            Some([Value::Text(b"chunk"), Value::Text(numbers), ..]) => {
                self.chunk(transaction, serde_json::from_slice(numbers)?, charset, out)
            }
            Some([Value::Text(kind), detail, data, ..]) => {
                let text =
                    |value: &Value<'_>| if let Value::Text(bytes) = value { lossy(bytes) } else { String::new() };
                self.signal(kind, &text(detail), &text(data), out)
            }
            _ => self.table_row(number, transaction, row, out),
        }
    }

    fn table_row(&mut self, number: ControlNumber, transaction: u32, row: &Row<'_>, out: &mut Captured) -> Result<()> {
        self.mark_views(row.table, Some(row), out)?;
        let Some(entity) = self.entities.of_table(row.table) else {
            self.runs_over(row.table).for_each(Run::end);
            return Ok(());
        };
        let change = self.tables.get(&row.table).and_then(|table| table.change(row));
        let mut change = change.ok_or_else(|| protocol("a row does not match its table's description"))?;
        change.key_was_taken = entity.routing.key_is_deferrable && self.taken_keys.note(row.table, &change);
        let runs = self.backfills.values_mut().filter(|run| Some(run.table) == entity.routing.table);
        runs.for_each(|run| run.note(transaction, number, &change));
        if !self.suppression.is_for_all {
            let lsn = entity.routing.shows_lsn.then_some(self.lsn.0);
            self.renderer.with_lsn(lsn, |renderer| entity.change(number, &change, renderer, &mut self.rendered));
        }
        let rendered = RenderedChange::new(entity, &self.position, &self.renderer, &self.rendered, &self.suppression);
        self.tracer.row(&rendered, &change, &mut out.traced);
        self.emit_unless_suppressed(out);
        Ok(())
    }

    /// A backfill's mark, which reserves `numbers`. Its rows are no part of the transaction that marks them.
    fn chunk(&mut self, transaction: u32, numbers: u32, charset: &Charset, out: &mut Captured) -> Result<()> {
        self.indexer.end(&mut out.events);
        self.renderer.set_index(None);
        let Self { entities, tables, renderer, backfills, position, .. } = self;
        let number = position.control_number;
        let mut mark = Watermark { transaction, number, entities, tables, charset, renderer };
        backfills.iter_mut().try_for_each(|(id, run)| run.emit(*id, &mut mark, out))?;
        position.control_number.0 = number.0.saturating_add(numbers.into());
        Ok(())
    }

    fn signal(&mut self, kind: &[u8], detail: &str, data: &str, out: &mut Captured) -> Result<()> {
        self.cause = None;
        match kind {
            b"documents" => self.documents(detail, data, out)?,
            b"rows" => self.existing_rows(detail, data, out)?,
            b"turn" => self.end_turn(serde_json::from_str(detail)?, out),
            b"take_over" if self.follows_routing => self.request_take_over(detail, data, out)?,
            b"suppress" => self.suppression.is_for_all = true,
            b"suppress_for" => _ = self.suppression.endpoints.insert(serde_json::from_str(detail)?),
            b"erase" => self.erasures.push(serde_json::from_str(detail)?),
            b"mark" => out.wait_barrier = Some(self.position.control_number),
            b"config" => out.config_xids.push(serde_json::from_str(detail)?),
            b"context" => self.renderer.context = serde_json::from_str(detail)?,
            // Deferred handlers share a transaction, and one must not silence the next.
            b"handler" => {
                self.renderer.context = serde_json::from_str(detail)?;
                self.end_suppression();
            }
            b"altered" => {
                let Alteration { entity_id, unless_truncated } = serde_json::from_str(detail)?;
                let is_told = self.truncated.remove(&entity_id) && unless_truncated;
                if let Some(entity) = self.entities.get(entity_id).filter(|_| !is_told) {
                    let (number, data) = (self.position.control_number, serde_json::from_str(data)?);
                    entity.alter(number, &data, &mut self.renderer, &mut self.rendered);
                }
            }
            b"event" | b"audit" => {
                let (raised, number): (Raised<'_>, _) = (serde_json::from_str(detail)?, self.position.control_number);
                if let Some(to) = raised.to.as_ref().filter(|_| self.follows_routing) {
                    let heading = Heading::new(&to.entity, &raised.event, to.category.clone(), &to.source);
                    self.rendered.push(Routed {
                        lane: LaneId { endpoint_id: to.endpoint_id, entity_id: raised.entity_id },
                        event: Arc::new(self.renderer.raised(number, &heading, &raised, data)),
                        defect: raised.cause.map(Into::into),
                    });
                } else if let Some(entity) = self.entities.get(raised.entity_id).filter(|_| raised.to.is_none()) {
                    entity.raise(number, &raised, data, &mut self.renderer, &mut self.rendered);
                    if kind == b"event" {
                        let mut rendered = RenderedChange::new(
                            entity,
                            &self.position,
                            &self.renderer,
                            &self.rendered,
                            &self.suppression,
                        );
                        rendered.correlation_id = raised.correlation_id.as_deref().or(rendered.correlation_id);
                        self.tracer.other(&rendered, &raised.event, raised.key.as_deref(), &mut out.traced);
                        self.emit_unless_suppressed(out);
                    }
                }
            }
            _ => {}
        }
        self.emit(out);
        Ok(())
    }

    fn switch(&mut self, routing: Routing) {
        self.has_hashes |= !routing.routes.is_empty() && routing.columns.iter().any(|it| it.mask == Some(Mask::Hash));
        for table in routing.tables() {
            self.tables.entry(table).and_modify(Table::forget_description);
        }
        // The table may leave the publication, so that its changes go unseen.
        if let Some(table) = routing.table.filter(|_| routing.routes.is_empty()) {
            self.runs_over(table).for_each(Run::end);
        }
        self.entities.switch(routing);
    }
}

fn protocol(cause: &str) -> Error {
    Error::Protocol(cause.into())
}
