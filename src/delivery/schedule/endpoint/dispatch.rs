//! The choice of what an endpoint is sent next.
//!
//! First attempts go by control number, passing over the lanes that are blocked; in strict order those hold up all.
//! Retries take turns among themselves, and alternate with first attempts, so that neither starves the other.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{EndpointSchedule, Sent};
use crate::delivery::schedule::held_keys::Hold;
use crate::endpoint::BUNDLE_BYTES;
use crate::model::{ControlNumber, Event, Micros, Outgoing, Sequence};
use crate::store::{Origin, RequestKind};

/// Enough for lapin to write in large pieces, and few enough to keep several batches in flight.
const BATCH: usize = 1024;

enum Next {
    Lane(usize),
    /// An older event may be in the backlog, or yet to be read again.
    Unloaded,
    Nothing,
}

impl EndpointSchedule {
    /// The next batch to send; empty if nothing can go now. Transactions up to `committed_through` have been read whole.
    pub fn dispatch(&mut self, committed_through: ControlNumber, now: Micros) -> Vec<Outgoing> {
        self.received_through = self.received_through.max(committed_through);
        self.feed_merges();
        if !self.link.is_open() {
            return Vec::new();
        }
        if now >= self.blocked_until {
            self.blocked_until = Micros::MAX;
            std::mem::take(&mut self.blocked).into_iter().for_each(|index| self.reschedule(index));
        }
        let mut batch = std::mem::take(&mut self.open_bundle);
        let (room, mut bundle_start) = (self.room(self.flight.len() - batch.len()).min(BATCH), 0);
        loop {
            if !self.finish_bundle(&mut batch, bundle_start, committed_through, now) {
                self.open_bundle = batch.split_off(bundle_start);
                break;
            }
            let is_one_message = self.link.is_strict && self.link.bundles_transactions && !batch.is_empty();
            if batch.len() >= room || is_one_message || !self.link.has_room_for_bytes() {
                break;
            }
            bundle_start = batch.len();
            self.retry_is_next = !self.retry_is_next;
            let first = if self.retry_is_next { self.take_retry(now) } else { None };
            let Some(event) = first.or_else(|| self.take_first_attempt(now)).or_else(|| self.take_retry(now)) else {
                break;
            };
            batch.push(event);
        }
        if self.link.is_half_open() && self.flight.is_empty() && self.wanted_load(now).is_none() {
            self.clear_fault();
        }
        batch
    }

    fn room(&self, in_flight: usize) -> usize {
        match (self.link.is_strict && in_flight > 0, self.singles) {
            (true, _) => 0,
            (false, 0) => self.link.room(in_flight),
            (false, _) => self.link.room(in_flight).min(1),
        }
    }

    /// Adds the rest of the transaction that begins at `start`, whatever the room. False if more of it may yet come.
    fn finish_bundle(
        &mut self,
        batch: &mut Vec<Outgoing>,
        start: usize,
        committed_through: ControlNumber,
        now: Micros,
    ) -> bool {
        if !self.link.bundles_transactions || self.singles > 0 {
            return true;
        }
        let size = |event: &Event| event.body.len() + 1;
        let mut bytes = 1 + batch[start..].iter().map(|it| size(&it.event)).sum::<usize>();
        while let Some(last) = batch[start..].last().filter(|last| !last.is_retry && !last.event.ends_transaction()) {
            let index = match self.next(now) {
                Next::Lane(index) => index,
                Next::Unloaded => return false,
                Next::Nothing => return last.event.number <= committed_through,
            };
            let belongs = |next: &&Arc<Event>| next.transaction() == last.event.transaction();
            let Some(next) = self.lanes[index].lane.next().filter(belongs) else { break };
            bytes += size(next);
            if bytes > BUNDLE_BYTES {
                break;
            }
            batch.extend(self.take_first_attempt(now));
        }
        true
    }

    fn take_first_attempt(&mut self, now: Micros) -> Option<Outgoing> {
        let Next::Lane(index) = self.next(now) else { return None };
        self.ready.pop();
        let state = &mut self.lanes[index];
        let event = state.lane.send()?;
        let hold = state.held_keys.of(&event);
        self.reschedule(index);
        Some(self.send(index, event, None, hold, now))
    }

    /// The lane whose event goes next, which is left at the top of `ready`.
    fn next(&mut self, now: Micros) -> Next {
        while let Some(&Reverse((number, index))) = self.ready.peek() {
            let lane = &self.lanes[index].lane;
            if !lane.has_unsent() || number != lane.next_number() || !(lane.is_behind || lane.next().is_some()) {
                self.ready.pop();
                self.reschedule(index);
            } else if let Some(until) = self.lane_blocked_until(index, now) {
                self.blocked_until = self.blocked_until.min(until);
                if self.link.is_strict {
                    self.is_backed_up = true;
                    return Next::Nothing;
                }
                self.ready.pop();
                self.blocked.push(index);
            } else {
                let is_oldest = self.lanes[index].lane.next().is_some() && self.horizon.is_none_or(|it| number < it);
                // Without storage nothing more is read.
                let is_reached = number <= self.received_through || self.lacks_storage;
                return if is_oldest && is_reached { Next::Lane(index) } else { Next::Unloaded };
            }
        }
        if self.horizon.is_some() { Next::Unloaded } else { Next::Nothing }
    }

    fn lane_blocked_until(&mut self, index: usize, now: Micros) -> Option<Micros> {
        if self.is_retrying && self.link.is_strict {
            return Some(Micros::MAX);
        }
        let state = &mut self.lanes[index];
        let next = state.lane.next();
        let is_draining = next.and_then(|next| state.held_keys.of(next)) == Some(Hold::Draining);
        // It goes to be merged; or merged events from before coalescing was turned off go first.
        let waits_for_merges =
            (self.link.coalesces || !state.merging.is_empty()) && next.is_none_or(|it| it.is_coalesced());
        if is_draining || waits_for_merges {
            state.lane.is_behind = true;
            return Some(Micros::MAX);
        }
        self.obstacle(index, true, now)
    }

    /// When to ask again, if a pause, a full queue or a limit holds up the lane and its retries.
    fn obstacle(&mut self, index: usize, is_first_attempt: bool, now: Micros) -> Option<Micros> {
        let state = &mut self.lanes[index];
        let queue_full_until = state.backpressure.as_ref().and_then(|it| it.full_until(state.in_flight, now));
        if let Some(until) = queue_full_until.or(state.is_paused.then_some(Micros::MAX)) {
            state.lane.is_behind |= is_first_attempt;
            return Some(until);
        }
        let (window, until) =
            state.windows.iter().find_map(|&window| Some((window, self.windows[window].full_until(now)?)))?;
        let limit = &self.windows[window].limit;
        if is_first_attempt || state.retries.next_is_merged() {
            state.lane.held_by = Some(limit.id);
        }
        state.lane.is_behind |= is_first_attempt && limit.entity_id.is_some();
        self.is_backed_up |= is_first_attempt && limit.entity_id.is_none();
        Some(until)
    }

    fn take_retry(&mut self, now: Micros) -> Option<Outgoing> {
        if now < self.retries_blocked_until {
            return None;
        }
        let mut blocked_until = Micros::MAX;
        // A whole round without a send leaves the order as it was.
        for _ in 0..self.retry_turns.len() {
            let index = self.retry_turns.pop_front()?;
            let obstacle = self.obstacle(index, false, now);
            let state = &mut self.lanes[index];
            if !state.held_keys.is_empty() && state.retries.next_is_merged_truncate() {
                // It follows the retries of all keys, which can be loaded only once it is out of the way.
                state.retries.forget_queued();
                state.retries.due = false;
            }
            let retry = if obstacle.is_none() { state.retries.send() } else { None };
            state.retries.scheduled = !state.retries.is_empty();
            self.retry_turns.extend(state.retries.scheduled.then_some(index));
            if let Some((origin, event)) = retry {
                let hold = match origin {
                    Origin::ErrorLog(_) => None,
                    Origin::Request(_, RequestKind::PutAside) => state.held_keys.of_loaded(&event),
                    Origin::Request(..) => state.held_keys.of_retried(&event),
                };
                return Some(self.send(index, event, Some(origin), hold, now));
            }
            blocked_until = blocked_until.min(obstacle.unwrap_or(Micros::MAX));
        }
        self.retries_blocked_until = blocked_until;
        None
    }

    fn send(
        &mut self,
        index: usize,
        event: Arc<Event>,
        origin: Option<Origin>,
        hold: Option<Hold>,
        now: Micros,
    ) -> Outgoing {
        let state = &mut self.lanes[index];
        let behind = if let Some(Hold::Behind(root)) = hold { Some(root) } else { None };
        state.in_flight += 1;
        match behind {
            Some(root) => {
                state.aside_in_flight += 1;
                state.held_keys.note_put_aside(&event, root);
            }
            None => state.windows.iter().for_each(|&window| self.windows[window].send()),
        }
        let (entity_id, is_retry) = (state.lane.id.entity_id, origin.is_some());
        let goes_alone = !matches!(origin, None | Some(Origin::Request(_, RequestKind::Merged { .. })));
        let sequence = Sequence { sent: self.completed + self.flight.len(), completed: self.completed };
        let retry = origin.map(|origin| Box::new((origin, event.clone())));
        self.flight.push_back(Sent { lane: index, retry, behind, is_counted: behind.is_none(), bytes: event.weight() });
        self.link.sent(event.weight(), now);
        Outgoing { event, entity_id, is_retry, goes_alone, sequence, withheld: behind.map(|_| Box::default()) }
    }

    /// When a limit next makes room for a lane that could use it.
    pub fn wake_at(&self) -> Option<Micros> {
        let could_send =
            self.room(self.flight.len()) > 0 && self.link.has_room_for_bytes() && self.open_bundle.is_empty();
        let for_retries = if self.retry_turns.is_empty() { Micros::MAX } else { self.retries_blocked_until };
        Some(self.blocked_until.min(for_retries)).filter(|&time| could_send && time < Micros::MAX)
    }
}
