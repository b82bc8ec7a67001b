//! One lane's events, in control-number order:
//!
//! ```text
//! delivered | flight | loaded | only in the backlog | fresh
//!           ^ delivered_through
//!                             ^ loaded_through      ^ stored_through
//! ```
//!
//! Invariant: every undelivered event up to `stored_through` is in the backlog, and every later one is in
//! memory. So all is settled up to the greater of `delivered_through` and `stored_through`, and an event is
//! forgotten only once it is delivered or stored. Events in flight may lie on either side of `stored_through`.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::{ControlNumber, Event, LaneId, LimitId, Micros};
use crate::store::{BacklogBatch, LaneRecord, Stored};

#[derive(Debug)]
struct Entry {
    event: Arc<Event>,
    arrived_at: Micros,
    /// Once stored: how many events follow it in its batch.
    followers: u32,
}

#[derive(Debug)]
pub struct Lane {
    pub id: LaneId,
    flight: VecDeque<Entry>,
    loaded: VecDeque<Entry>,
    fresh: VecDeque<Entry>,
    delivered_through: ControlNumber,
    loaded_through: ControlNumber,
    stored_through: ControlNumber,
    loaded_bytes: usize,
    unsettled_bytes: usize,
    /// As in `LaneRecord`, for SQL's counts.
    head_left: u32,
    head_at: Micros,
    /// The limit that last held the lane up, until it has caught up.
    pub held_by: Option<LimitId>,
    /// Likewise, whether something that holds up no other lane has: its own limit, a full queue, a key or a pause.
    pub is_behind: bool,
    saved: Option<LaneRecord>,
}

impl Lane {
    pub fn new(id: LaneId, saved: Option<LaneRecord>) -> Self {
        let delivered_through = saved.as_ref().map(|saved| saved.delivered_through).unwrap_or_default();
        Self {
            id,
            flight: VecDeque::new(),
            loaded: VecDeque::new(),
            fresh: VecDeque::new(),
            delivered_through,
            loaded_through: delivered_through,
            stored_through: saved.as_ref().map(|saved| saved.settled_through).unwrap_or_default(),
            loaded_bytes: 0,
            unsettled_bytes: 0,
            head_left: saved.as_ref().map_or(0, |saved| saved.head_left),
            head_at: saved.as_ref().map_or(0, |saved| saved.head_at),
            held_by: None,
            is_behind: false,
            saved,
        }
    }

    /// Whether a restart has brought an event again that an earlier run settled.
    pub fn has_settled(&self, number: ControlNumber) -> bool {
        number <= self.delivered_through.max(self.stored_through)
    }

    pub fn is_past(&self, number: ControlNumber) -> bool {
        self.delivered_through >= number || self.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.flight.is_empty() && !self.has_unsent()
    }

    pub fn push(&mut self, event: Arc<Event>, now: Micros) {
        self.unsettled_bytes += event.weight();
        self.fresh.push_back(Entry { event, arrived_at: now, followers: 0 });
    }

    /// The event to send next, unless it must be loaded first.
    pub fn next(&self) -> Option<&Arc<Event>> {
        self.loaded.front().or(self.fresh.front().filter(|_| !self.has_unloaded())).map(|entry| &entry.event)
    }

    /// The next event's number, or while that must be loaded the least that it can be.
    pub fn next_number(&self) -> ControlNumber {
        self.next().map_or(ControlNumber(self.loaded_through.0 + 1), |next| next.number)
    }

    pub fn send(&mut self) -> Option<Arc<Event>> {
        let event = self.next()?.clone();
        let stored = self.loaded.pop_front().inspect(|entry| self.loaded_bytes -= entry.event.weight());
        self.flight.extend(stored.or_else(|| self.fresh.pop_front()));
        if !self.has_unsent() {
            (self.held_by, self.is_behind) = (None, false);
        }
        Some(event)
    }

    /// Lets go of the next event, which the next save stores elsewhere. Nothing may be in flight.
    pub fn hand_over(&mut self) -> Option<Arc<Event>> {
        let held_by = self.held_by;
        self.send()?;
        self.held_by = held_by;
        self.pop_in_flight()
    }

    /// Lets go of the oldest event in flight, which was confirmed or is being logged.
    pub fn pop_in_flight(&mut self) -> Option<Arc<Event>> {
        let Entry { event, followers, .. } = self.flight.pop_front()?;
        if event.number > self.stored_through {
            self.unsettled_bytes -= event.weight();
        } else {
            self.head_left = followers;
            self.head_at = self.flight.front().or(self.loaded.front()).map_or(&event, |next| &next.event).committed_at;
        }
        self.delivered_through = self.delivered_through.max(event.number);
        Some(event)
    }

    /// Puts the events in flight back, to be sent again.
    pub fn rewind(&mut self) {
        while let Some(entry) = self.flight.pop_back() {
            if entry.event.number > self.stored_through {
                self.fresh.push_front(entry);
            } else if entry.event.number > self.delivered_through {
                self.loaded_bytes += entry.event.weight();
                self.loaded.push_front(entry);
            }
        }
    }

    /// Hands over everything unsettled for the backlog. It counts as stored from now on.
    pub fn spill(&mut self, keeps_in_hand: bool) -> Vec<BacklogBatch> {
        let first_unstored = self.flight.partition_point(|entry| entry.event.number <= self.stored_through);
        let unstored = self.flight.range(first_unstored..).chain(&self.fresh);
        let batches = BacklogBatch::split(self.id, unstored.map(|entry| entry.event.clone()));
        let Some(last) = batches.last().and_then(|batch| batch.events.last()) else { return batches };

        let followers = batches.iter().flat_map(|batch| (0..batch.events.len() as u32).rev());
        for (entry, followers) in self.flight.range_mut(first_unstored..).chain(&mut self.fresh).zip(followers) {
            entry.followers = followers;
        }
        let fresh = std::mem::take(&mut self.fresh);
        match fresh.front() {
            _ if self.has_unloaded() => {}
            Some(first) if !keeps_in_hand => self.loaded_through = ControlNumber(first.event.number.0 - 1),
            _ => {
                self.loaded_bytes += fresh.iter().map(|entry| entry.event.weight()).sum::<usize>();
                self.loaded.extend(fresh);
                self.loaded_through = last.number;
            }
        }
        (self.stored_through, self.unsettled_bytes) = (last.number, 0);
        batches
    }

    /// Forgets the newest stored events beyond `allowance` bytes, but never the next one.
    pub fn trim(&mut self, allowance: usize) {
        while self.loaded_bytes > allowance
            && self.loaded.len() > 1
            && let Some(entry) = self.loaded.pop_back()
        {
            self.loaded_bytes -= entry.event.weight();
            self.loaded_through = ControlNumber(entry.event.number.0 - 1);
        }
        for queue in [&mut self.flight, &mut self.loaded, &mut self.fresh] {
            if queue.capacity() > 4 * queue.len() + 64 {
                queue.shrink_to(2 * queue.len());
            }
        }
    }

    /// The number to read the backlog after, if the lane is running out of events.
    pub fn wants_after(&self, allowance: usize) -> Option<ControlNumber> {
        (self.has_unloaded() && self.loaded_bytes <= allowance / 2).then_some(self.loaded_through)
    }

    /// Takes the next events of the backlog, less those that it has. With none, the backlog has no more.
    pub fn load(&mut self, events: Vec<Stored>) {
        let had = self.loaded_through;
        self.loaded_through = events.last().map_or(self.stored_through, |last| last.event.number).max(had);
        for Stored { event, followers } in events.into_iter().filter(|stored| stored.event.number > had) {
            self.loaded_bytes += event.weight();
            self.loaded.push_back(Entry { event, arrived_at: 0, followers });
        }
    }

    /// Forgets the events that were taken out of the backlog.
    pub fn discard(&mut self, through: ControlNumber) {
        let gone = self.loaded.partition_point(|entry| entry.event.number <= through);
        self.loaded_bytes -= self.loaded.drain(..gone).map(|entry| entry.event.weight()).sum::<usize>();
        self.delivered_through = self.delivered_through.max(through);
        self.loaded_through = self.loaded_through.max(through);
        self.is_behind &= self.has_unsent();
    }

    pub fn has_unloaded(&self) -> bool {
        self.loaded_through < self.stored_through
    }

    pub fn has_in_flight(&self) -> bool {
        !self.flight.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        !self.fresh.is_empty() || !self.loaded.is_empty() || self.has_unloaded()
    }

    pub fn is_waiting(&self) -> bool {
        (self.held_by.is_some() && self.has_unsent())
            || self.is_behind
            || !self.loaded.is_empty()
            || self.has_unloaded()
    }

    pub fn loaded_bytes(&self) -> usize {
        self.loaded_bytes
    }

    pub fn unsettled_bytes(&self) -> usize {
        self.unsettled_bytes
    }

    /// The oldest event that a crash would have to read again, and when it arrived.
    pub fn oldest_unsettled(&self) -> Option<(ControlNumber, Micros)> {
        let first = self.flight.partition_point(|entry| entry.event.number <= self.stored_through);
        self.flight.get(first).or(self.fresh.front()).map(|entry| (entry.event.number, entry.arrived_at))
    }

    /// The lane's record, if it says anything that neither the saved one nor the checkpoint does.
    pub fn take_record(&mut self, checkpoint: ControlNumber) -> Option<LaneRecord> {
        let record = LaneRecord {
            lane: self.id,
            settled_through: self.delivered_through.max(self.stored_through),
            delivered_through: self.delivered_through,
            head_left: self.head_left,
            head_at: self.head_at,
            held_by: self.held_by,
        };
        let saved_delivered = self.saved.as_ref().map(|saved| saved.delivered_through).unwrap_or_default();
        let is_held_anew = self.held_by != self.saved.as_ref().and_then(|saved| saved.held_by);
        // A restart would bring settled events again; or SQL would count delivered ones, or show a wrong reason.
        let matters = record.settled_through > checkpoint || self.stored_through > saved_delivered || is_held_anew;
        (matters && self.saved.as_ref() != Some(&record)).then(|| self.saved.insert(record).clone())
    }
}
