//! Has PostgreSQL read the documents whose keys the stream has marked. They come back through the stream.
//!
//! Invariant: a mark is forgotten only once a committed transaction has read its documents or stored it, and until
//! then `oldest_dirty` keeps the checkpoint before its change.
//!
//! Each reading has one call for its fresh marks and one for what is stored under way at most, and all share four
//! connections, of which stored work gets two. Marks that wait, or are many, are stored through the leader's session.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::FuturesUnordered;
use serde_json::json;
use tokio::time::Instant;

use super::calls::{Caller, Calls, Failure, Step};
use super::marks::{Batch, Batches};
use super::pace::{Pace, Sizes};
use crate::model::{Captured, ControlNumber, LaneId, ReadingId};
use crate::postgres::{LOCK_NOT_AVAILABLE, Session};
use crate::store::Store;

const CONNECTIONS: usize = 4;
const CONNECTIONS_FOR_STORED: usize = 2;
const LONGEST_IN_MEMORY: Duration = Duration::from_secs(1);
/// Past the first, marks are stored; past the second, the stream waits for that.
const WORTH_STORING: usize = 1 << 20;
const MOST_BYTES: usize = 4 << 20;
const LOCK_WAIT: Duration = Duration::from_millis(200);
const FAULT_WAIT: Duration = Duration::from_secs(1);
const RETRY_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Reading {
    batches: Batches,
    /// The first number of the batch that is being read.
    in_reading: Option<ControlNumber>,
    /// Until then marks are not read, and so come to be stored.
    marks_rest: Option<Instant>,
    marks_turn: Option<Instant>,
    may_have_stored: bool,
    is_working_off: bool,
    stored_rest: Option<Instant>,
    takes_newest: bool,
    pace: Pace,
    logged: String,
}

enum Done {
    /// Whether that left any stored.
    ReadMarks(Batch, Result<bool, Failure>),
    StoredMarks(Batch, Result<(), Failure>),
    WorkedOff(Sizes, Result<Step, Failure>),
}

pub struct Documents {
    calls: Calls,
    readings: HashMap<ReadingId, Reading>,
    under_way: FuturesUnordered<BoxFuture<'static, (ReadingId, Done, Option<Session>)>>,
    idle: Vec<Session>,
    /// The first number of the batch that is being stored.
    in_storing: Option<ControlNumber>,
    storing_rest: Option<Instant>,
}

impl Documents {
    pub fn new(store: Arc<Store>, caller: Caller) -> Self {
        let (readings, under_way, idle, in_storing, storing_rest) = Default::default();
        Self { calls: Calls::new(store, caller), readings, under_way, idle, in_storing, storing_rest }
    }

    /// These have stored work.
    pub fn note_stored(&mut self, readings: &[ReadingId]) {
        readings.iter().for_each(|&id| self.readings.entry(id).or_default().may_have_stored = true);
    }

    pub fn accept(&mut self, captured: &mut Captured) {
        if captured.dirty.is_empty() && captured.turns.is_empty() {
            return;
        }
        let now = Instant::now();
        for mark in captured.dirty.drain(..) {
            self.readings.entry(mark.reading_id).or_default().batches.add(mark, now);
        }
        for turn in &captured.turns {
            self.readings.entry(turn.reading_id).and_modify(|reading| reading.pace.seen(turn.lanes.clone(), now));
        }
    }

    pub fn oldest_dirty(&self) -> Option<ControlNumber> {
        let held = |reading: &Reading| [reading.in_reading, reading.batches.oldest().map(|batch| batch.first_number)];
        self.readings.values().flat_map(held).chain([self.in_storing]).flatten().min()
    }

    /// Drops the calls that are under way, one of which may have the leader's session. Returns the oldest mark.
    pub fn stop(&mut self) -> Option<ControlNumber> {
        self.under_way.clear();
        self.oldest_dirty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes() < MOST_BYTES
    }

    fn bytes(&self) -> usize {
        self.readings.values().map(|reading| reading.batches.bytes()).sum()
    }

    /// Starts what calls it can. `is_past` tells whether a lane holds nothing up to a number.
    pub fn advance(&mut self, is_past: impl Fn(LaneId, ControlNumber) -> bool) {
        if self.readings.is_empty() {
            return;
        }
        let now = Instant::now();
        self.readings.values_mut().for_each(|reading| reading.pace.note_delivery(now, &is_past));
        // Stored work first, since it never takes all connections.
        while self.work_off(now).or_else(|| self.read_marks(now)).is_some() {}
        self.store_marks(now);
    }

    fn has_connection(&self) -> bool {
        self.under_way.len() - usize::from(self.in_storing.is_some()) < CONNECTIONS
    }

    fn read_marks(&mut self, now: Instant) -> Option<()> {
        self.has_connection().then_some(())?;
        let is_ready = |reading: &Reading| reading.in_reading.is_none() && reading.marks_rest <= Some(now);
        let ready = self.readings.iter_mut().filter(|(_, it)| is_ready(it) && it.batches.oldest().is_some());
        let (&id, reading) = ready.min_by_key(|(_, reading)| reading.marks_turn)?;
        let batch = reading.batches.take_oldest()?;
        (reading.in_reading, reading.marks_turn) = (Some(batch.first_number), Some(now));
        let (calls, mut session) = (self.calls.clone(), self.idle.pop());
        let call = async move {
            let outcome = calls.read_marks(&mut session, id, batch.to_json()).await;
            (id, Done::ReadMarks(batch, outcome), session)
        };
        self.under_way.push(call.boxed());
        Some(())
    }

    fn store_marks(&mut self, now: Instant) -> Option<()> {
        (self.in_storing.is_none() && self.storing_rest <= Some(now)).then_some(())?;
        let are_many = self.bytes() > WORTH_STORING;
        let waiting = self.readings.iter_mut().filter_map(|(id, it)| Some((it.batches.oldest()?.began, *id, it)));
        let (began, id, reading) = waiting.min_by_key(|(began, ..)| *began)?;
        (are_many || now > began + LONGEST_IN_MEMORY).then_some(())?;
        let (batch, calls) = (reading.batches.take_oldest()?, self.calls.clone());
        self.in_storing = Some(batch.first_number);
        let call = async move {
            let outcome = calls.store_marks(id, batch.to_json()).await;
            (id, Done::StoredMarks(batch, outcome), None)
        };
        self.under_way.push(call.boxed());
        Some(())
    }

    fn work_off(&mut self, now: Instant) -> Option<()> {
        let working = self.readings.values().filter(|reading| reading.is_working_off).count();
        (self.has_connection() && working < CONNECTIONS_FOR_STORED).then_some(())?;
        let ready = (self.readings.iter_mut())
            .filter(|(_, it)| it.may_have_stored && !it.is_working_off && it.stored_rest <= Some(now))
            .filter_map(|(id, reading)| Some((reading.pace.next_sizes()?, *id, reading)));
        let (sizes, id, reading) = ready.min_by_key(|(.., reading)| reading.stored_rest)?;
        (reading.is_working_off, reading.may_have_stored, reading.takes_newest) = (true, false, !reading.takes_newest);
        let given = json!({"sent": sizes.sent, "noted": sizes.noted, "takes_newest": reading.takes_newest});
        let (calls, mut session) = (self.calls.clone(), self.idle.pop());
        let call = async move { (id, Done::WorkedOff(sizes, calls.work_off(&mut session, id, given).await), session) };
        self.under_way.push(call.boxed());
        Some(())
    }

    /// Completes when a call has, after which `advance` may have more to do. Cancelling it loses nothing.
    pub async fn progressed(&mut self) {
        let Some((id, done, session)) = self.under_way.next().await else { return std::future::pending().await };
        self.idle.extend(session);
        let (now, reading) = (Instant::now(), self.readings.entry(id).or_default());
        match done {
            Done::ReadMarks(batch, outcome) => {
                reading.in_reading = None;
                match outcome {
                    Ok(has_stored) => reading.may_have_stored |= has_stored,
                    Err(failure) => {
                        reading.marks_rest = Some(now + wait_after(&failure));
                        // It must not fail again with the marks that come after it.
                        reading.batches.put_back(batch.overdue(LONGEST_IN_MEMORY));
                    }
                }
            }
            Done::StoredMarks(batch, outcome) => {
                (self.in_storing, reading.may_have_stored) = (None, true);
                if let Err(failure) = outcome {
                    reading.log(&failure);
                    reading.batches.put_back(batch);
                    self.storing_rest = Some(now + RETRY_WAIT);
                }
            }
            Done::WorkedOff(sizes, outcome) => {
                (reading.is_working_off, reading.stored_rest) = (false, Some(now));
                reading.may_have_stored |= !matches!(outcome, Ok(Step::Idle));
                match outcome {
                    Ok(Step::Read { took, outcome }) => reading.pace.read(sizes, took, outcome),
                    Ok(Step::Idle | Step::Expanded) => {}
                    Err(failure) => {
                        if matches!(failure, Failure::TimedOut) {
                            reading.pace.timed_out(sizes);
                        }
                        reading.log(&failure);
                        reading.stored_rest = Some(now + wait_after(&failure));
                    }
                }
            }
        }
    }
}

impl Reading {
    fn log(&mut self, failure: &Failure) {
        let cause = failure.to_string();
        if std::mem::replace(&mut self.logged, cause) != self.logged {
            tracing::warn!("reading a view's documents is held up: {}", self.logged);
        }
    }
}

fn wait_after(failure: &Failure) -> Duration {
    match failure {
        Failure::Postgres(error) if error.code() != Some(LOCK_NOT_AVAILABLE) => FAULT_WAIT,
        _ => LOCK_WAIT,
    }
}
