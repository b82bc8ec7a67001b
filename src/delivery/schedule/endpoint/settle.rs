//! What an endpoint's receipts settle, and what a fault or a full queue takes back.

use std::sync::Arc;

use super::{EndpointSchedule, Sent};
use crate::delivery::schedule::Notice;
use crate::delivery::schedule::backpressure::Backpressure;
use crate::endpoint::{Outcome, Receipt};
use crate::model::{Event, Micros};
use crate::store::{Failure, FailureReason, Origin, RequestKind, Retried};

impl EndpointSchedule {
    /// Settles the oldest events in flight, and tells `confirmed` of each that left a lane for the endpoint.
    pub fn settle(&mut self, mut receipt: Receipt, now: Micros, mut confirmed: impl FnMut(&Event)) {
        for outcome in receipt.outcomes() {
            let Some(sent) = self.complete(now) else { break };
            let index = sent.lane;
            match (&mut self.lanes[index].backpressure, outcome) {
                (Some(Backpressure { is_undoing: true, .. }), _) => {}
                (backpressure, Outcome::Full(cause)) => {
                    *backpressure = Some(Backpressure::new(backpressure.take(), cause, now))
                }
                (backpressure, outcome) => {
                    backpressure.iter_mut().filter(|_| sent.behind.is_none()).for_each(Backpressure::note_taken);
                    self.conclude(sent, outcome, &mut confirmed);
                    continue;
                }
            }
            self.undo(index);
        }
        if receipt.settled > 0 {
            self.clear_fault();
        }
        self.link.settled(receipt.settled, now);
        self.singles = self.singles.saturating_sub(receipt.settled);
        if receipt.is_cut {
            self.take_back(receipt.settled == 0, now);
        }
        if receipt.is_doubtful {
            self.link.doubted();
        }
    }

    fn conclude(
        &mut self,
        Sent { lane: index, retry, behind, .. }: Sent,
        outcome: Outcome,
        confirmed: impl FnOnce(&Event),
    ) {
        let state = &mut self.lanes[index];
        let (lane, bytes_before) = (state.lane.id, state.lane.unsettled_bytes());
        let (origin, event): (_, Arc<Event>) = match retry.map(|retry| *retry) {
            Some((origin, event)) => (Some(origin), event),
            None => match state.lane.pop_in_flight() {
                Some(event) => (None, event),
                None => return,
            },
        };
        self.unsettled_bytes -= bytes_before - state.lane.unsettled_bytes();
        if let (None, None, Outcome::Accepted) = (&origin, behind, &outcome) {
            return confirmed(&event);
        }
        let reason = match (behind, outcome) {
            (Some(root), _) => Some(FailureReason::Behind(root)),
            (None, Outcome::Behind) => Some(FailureReason::Behind(state.held_keys.root_of(&event))),
            (None, Outcome::Refused(cause)) => Some(FailureReason::Refused(cause)),
            (None, _) => None,
        };
        match reason {
            Some(FailureReason::Behind(root)) => state.held_keys.note_put_aside(&event, root),
            Some(_) => {
                state.held_keys.note_refused(&event);
                self.is_retrying |= self.link.is_strict;
            }
            None => {}
        }
        match (origin, reason) {
            // It is still due, and comes again.
            (Some(Origin::ErrorLog(_)), Some(FailureReason::Behind(_))) => {}
            (Some(Origin::ErrorLog(id)), reason) => {
                state.retries.note_outcome();
                let cause = if let Some(FailureReason::Refused(cause)) = reason { Some(cause) } else { None };
                self.retried.push(Retried { id, endpoint_id: self.id, cause, attempted: true });
            }
            (origin, reason) => {
                let is_first_attempt = matches!(origin, None | Some(Origin::Request(_, RequestKind::Merged { .. })));
                if let Some(Origin::Request(progress, kind)) = origin {
                    if let RequestKind::Merged { since } = kind {
                        state.merging.note_sent(since);
                    }
                    state.retries.note_outcome();
                    self.requests.push(progress);
                }
                match reason {
                    Some(reason) => self.log(Failure { lane, event, reason }),
                    None if is_first_attempt => confirmed(&event),
                    None => {}
                }
            }
        }
    }

    /// Once the last of a pushed-back lane's events has completed, they are all unsent again.
    fn undo(&mut self, index: usize) {
        let state = &mut self.lanes[index];
        state.retries.forget_queued();
        if state.in_flight == 0 {
            state.backpressure.iter_mut().for_each(|backpressure| backpressure.is_undoing = false);
            state.lane.rewind();
            state.lane.is_behind = state.lane.has_unsent();
            self.reschedule_all();
        }
    }

    /// In strict order, the events behind a batch's first message were never sent. If that message was a bundle and
    /// was refused, its events go again one at a time.
    fn take_back(&mut self, was_refused: bool, now: Micros) {
        if was_refused {
            self.singles = self.flight.len();
        } else {
            for sent in self.flight.iter_mut().filter(|sent| sent.is_counted) {
                self.lanes[sent.lane].windows.iter().for_each(|&window| self.windows[window].in_flight -= 1);
                sent.is_counted = false;
            }
        }
        self.rewind(now);
    }

    /// Takes the oldest event out of flight and counts it in its windows.
    fn complete(&mut self, now: Micros) -> Option<Sent> {
        let sent = self.flight.pop_front()?;
        let state = &mut self.lanes[sent.lane];
        self.link.completed(sent.bytes);
        self.completed += 1;
        state.in_flight -= 1;
        state.aside_in_flight -= usize::from(sent.behind.is_some());
        if sent.retry.is_some() {
            state.retries.complete();
        }
        for &window in state.windows.iter().filter(|_| sent.is_counted) {
            if self.windows[window].settle(now) {
                let limit = self.windows[window].limit.description.clone();
                self.notices.push(Notice::ThresholdCrossed { endpoint: self.link.name.clone(), limit });
            }
        }
        self.unblock();
        Some(sent)
    }

    /// Makes everything in flight unsent again. Retries come back from the store.
    pub fn rewind(&mut self, now: Micros) {
        while self.complete(now).is_some() {}
        self.forget_retries();
        self.lanes.for_each_active(|state| {
            state.lane.rewind();
            state.backpressure.iter_mut().for_each(|backpressure| backpressure.is_undoing = false);
        });
        self.open_bundle.clear();
        self.reschedule_all();
    }

    pub(super) fn clear_fault(&mut self) {
        if self.link.health.clear_fault() {
            self.notices.push(Notice::Recovered { endpoint: self.link.name.clone() });
        }
    }
}
