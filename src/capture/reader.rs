//! Feeds the stream to a `Capture`, and does the catalog look-ups that it asks for.

use std::sync::Arc;

use tokio::sync::mpsc::UnboundedReceiver;

use super::take_over::CatchUp;
use super::{Capture, Offer, ReadError};
use crate::model::{Captured, Lsn};
use crate::postgres::Error;
use crate::store::Store;
use crate::wal::{Item, Stream, pgoutput};

/// How PostgreSQL says that the publication did not exist at some point in the WAL: up to 17 as an
/// error that repeats for ever, from 18 as a warning, after which it skips changes.
const NO_PUBLICATION_ERROR: &str = "42704";
const NO_PUBLICATION_WARNING: &str = "55000";
/// A change that passes 1 GB as text: all of it, or one value. These too repeat for ever.
const TOO_LARGE: &str = "54000";
const VALUE_TOO_LARGE: &str = "invalid memory alloc request size";

/// Events are handed on after this much of the stream, or this many, while they are still in the cache.
const PIECE_BYTES: usize = 128 << 10;
const PIECE_EVENTS: usize = 1024;

pub struct Reader {
    stream: Stream,
    capture: Capture,
    store: Arc<Store>,
    offers: Option<UnboundedReceiver<Offer>>,
    /// It reads only the transactions that commit before this.
    pub(super) end: Option<Lsn>,
    pub(super) has_ended: bool,
    catch_up: Option<Box<CatchUp>>,
}

impl Reader {
    pub fn new(stream: Stream, capture: Capture, store: Arc<Store>, offers: Option<UnboundedReceiver<Offer>>) -> Self {
        Self { stream, capture, store, offers, end: None, has_ended: false, catch_up: None }
    }

    /// Waits for at least one event, mark or boundary. Cancelling it loses changes.
    pub async fn read(&mut self) -> Result<Captured, ReadError> {
        if let Some(request) = self.capture.take_over.take() {
            self.catch_up = CatchUp::begin(request, &self.store, &self.stream.charset).await?.map(Box::new);
        }
        if let Some(catch_up) = &mut self.catch_up {
            match catch_up.read(&self.store).await? {
                Some(captured) => return Ok(captured),
                None => self.catch_up = None,
            }
        }
        self.read_stream().await
    }

    pub(super) async fn read_stream(&mut self) -> Result<Captured, ReadError> {
        let (mut captured, mut bytes_read) = (Captured::default(), 0);
        while (bytes_read < PIECE_BYTES && captured.events.len() < PIECE_EVENTS) || captured.is_idle() {
            let item = self.stream.take().map_err(|error| match error {
                Error::Server(error) if error.code == NO_PUBLICATION_ERROR => ReadError::Gap(error.message),
                Error::Server(error) if error.code == TOO_LARGE || error.message.starts_with(VALUE_TOO_LARGE) => {
                    ReadError::Gap(format!(
                        "a change is larger than the 1 GB that PostgreSQL can send ({})",
                        error.message
                    ))
                }
                other => other.into(),
            });
            match item? {
                Some(Item::Data(lsn, bytes)) => {
                    bytes_read += bytes.len();
                    let mut converted = Vec::new();
                    let mut message = pgoutput::decode(&bytes, &self.stream.charset)?;
                    if let pgoutput::Message::Begin(transaction) = &message
                        && self.reaches_end(transaction.commit_lsn)
                    {
                        break;
                    }
                    if let (true, pgoutput::Message::Row(row)) = (self.stream.charset.converts(), &mut message) {
                        self.stream.charset.convert(row, &mut converted);
                    }
                    if let Some((table, types)) = self.capture.needed_description(&message) {
                        let description = self.store.describe(table, &types).await?;
                        self.capture.set_description(table, &description);
                    }
                    if let (pgoutput::Message::Begin(_), Some(offers)) = (&message, &mut self.offers) {
                        std::iter::from_fn(|| offers.try_recv().ok()).for_each(|offer| self.capture.accept(offer));
                    }
                    self.capture.lsn = lsn;
                    self.capture.apply(message, &self.stream.charset, &mut captured)?;
                    if self.capture.take_over.is_some() {
                        break;
                    }
                }
                Some(Item::Keepalive(lsn)) => {
                    if self.capture.transaction.is_none() && self.reaches_end(lsn) {
                        break;
                    }
                    self.capture.keepalive(lsn, &mut captured);
                }
                Some(Item::Warning(warning)) if warning.code == NO_PUBLICATION_WARNING => {
                    return Err(ReadError::Gap(warning.message));
                }
                Some(Item::Warning(warning)) => tracing::warn!("PostgreSQL warns: {warning}"),
                None if captured.is_idle() && captured.boundary.is_none() => {
                    // A walsender is silent for as long as it skips a table's rewrite.
                    if !self.stream.fill().await? && !self.store.is_busy(self.stream.pid).await? {
                        return Err(Error::Lost("no answer on the replication connection".into()).into());
                    }
                }
                None => break,
            }
        }
        self.capture.require_secret()?;
        Ok(captured)
    }

    fn reaches_end(&mut self, lsn: Lsn) -> bool {
        self.has_ended = self.end.is_some_and(|end| lsn >= end);
        self.has_ended
    }
}
