//! Reads what another reader left in its slot, at the place of a take-over's signal in rowcast's own stream.
//!
//! Invariant: the endpoint gets each transaction that commits before the signal's from that slot, and each later one
//! from rowcast's. The signal reserves a range of numbers that depends only on itself. So a restart gives the same
//! events the same numbers, and however the reading ends, no later event's number changes.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::watch;

use super::{Capture, ReadError, Reader, protocol};
use crate::model::{Boundary, Captured, EndpointId, Lsn, PrivateTables, TakeOver};
use crate::postgres::{Result, one_line};
use crate::store::Store;
use crate::wal::Connection;
use crate::wal::charset::Charset;

/// No change takes less of the WAL.
const LEAST_CHANGE_BYTES: u64 = 8;
/// The slot is gone, or PostgreSQL has invalidated it.
const SLOT_LOST: [&str; 2] = ["42704", "55000"];

pub struct Request {
    take_over: TakeOver,
    capture: Box<Capture>,
    end: Lsn,
}

impl Capture {
    pub(super) fn request_take_over(&mut self, detail: &str, routings: &str, out: &mut Captured) -> Result<()> {
        let take_over: TakeOver = serde_json::from_str(detail)?;
        let end = self.transaction.ok_or_else(|| protocol("a signal came outside a transaction"))?.commit_lsn;
        self.indexer.end(&mut out.events);
        // A publication of all tables has rowcast's own, which were applied in their own stream.
        let start = Boundary { lsn: Lsn::default(), ..self.position };
        let mut capture = Box::new(Self::new(start, PrivateTables::default(), serde_json::from_str(routings)?));
        capture.trace_after(self.tracer.after);
        let reserved = end.0.saturating_sub(take_over.restart_lsn.0) / LEAST_CHANGE_BYTES;
        self.position.control_number.0 = self.position.control_number.0.saturating_add_unsigned(reserved);
        self.take_over = Some(Request { take_over, capture, end });
        Ok(())
    }
}

pub struct CatchUp {
    endpoint_id: EndpointId,
    reader: Reader,
    /// Never raised, so that the slot stays where a restart needs it.
    _acknowledged: watch::Sender<Lsn>,
}

impl CatchUp {
    /// `None` if the slot can never be read.
    pub async fn begin(request: Request, store: &Arc<Store>, charset: &Charset) -> Result<Option<Self>, ReadError> {
        let Request { take_over: TakeOver { endpoint_id, slot, publication, .. }, capture, end } = request;
        let (acknowledged, position) = watch::channel(Lsn::default());
        let connection = Connection::connect_like(&store.session, charset.clone()).await?;
        let stream = match connection.stream(&slot, &publication, Lsn::default(), position).await {
            Ok(stream) => stream,
            Err(error) => return give_up(endpoint_id, error.into(), store).await,
        };
        tracing::info!("taking over: reading slot {slot} up to {end}");
        let mut reader = Reader::new(stream, *capture, store.clone(), None);
        reader.end = Some(end);
        Ok(Some(Self { endpoint_id, reader, _acknowledged: acknowledged }))
    }

    /// `None` at the end.
    pub async fn read(&mut self, store: &Store) -> Result<Option<Captured>, ReadError> {
        if self.reader.has_ended {
            return Ok(None);
        }
        match self.reader.read_stream().await {
            Ok(captured) => Ok(Some(Captured { boundary: None, ..captured })),
            Err(error) => give_up(self.endpoint_id, error, store).await,
        }
    }
}

/// What would fail for ever is a gap of this endpoint's tables, and holds up no other.
async fn give_up<T>(endpoint_id: EndpointId, error: ReadError, store: &Store) -> Result<Option<T>, ReadError> {
    let cause = match error {
        ReadError::Gap(cause) => cause,
        ReadError::Postgres(error) if error.code().is_some_and(|code| SLOT_LOST.contains(&code)) => one_line(error),
        passing => return Err(passing),
    };
    store.ask::<()>("report_take_over", json!({"endpoint_id": endpoint_id, "cause": cause})).await?;
    Ok(None)
}
