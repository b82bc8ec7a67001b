//! What an endpoint's lanes add to a save.

use super::{EndpointSchedule, LaneState};
use crate::model::{ControlNumber, Micros};
use crate::store::Save;

impl EndpointSchedule {
    /// Where the endpoint coalesces, takes tables' events out of their lanes, for the next save to merge.
    pub(super) fn feed_merges(&mut self) {
        if !self.link.coalesces {
            return;
        }
        let mut fed = Vec::new();
        self.lanes.for_each_active(|LaneState { lane, merging, .. }| {
            let (held, mut bytes) = (lane.unsettled_bytes(), 0);
            while !lane.has_in_flight()
                && lane.next().is_some_and(|next| next.is_coalesced())
                && let Some(event) = lane.hand_over()
            {
                bytes += event.weight();
                merging.push(&event);
            }
            lane.is_behind |= lane.has_unloaded();
            self.unsettled_bytes = self.unsettled_bytes + bytes - (held - lane.unsettled_bytes());
            self.bytes_to_save += bytes;
            fed.extend((bytes > 0 && lane.has_unsent()).then_some(lane.id.entity_id));
        });
        for entity_id in fed {
            let index = self.index(entity_id);
            self.schedule(index);
            self.unblock();
        }
    }

    /// Moves the events of waiting and stalled lanes into `save`.
    pub fn spill(&mut self, save: &mut Save, stalled_since: Micros) {
        self.feed_merges();
        let (is_held, is_backed_up) = (self.link.is_unavailable(), self.holds_older_events());
        let in_hand: usize = self.in_step().map(|it| it.lane.loaded_bytes() + it.lane.unsettled_bytes()).sum();
        let (all_fit, lane_allowance) = (self.horizon.is_none() && in_hand <= self.allowance(), self.lane_allowance());
        self.lanes.for_each_active(|LaneState { lane, merging, retries, .. }| {
            let stalled = lane.oldest_unsettled().is_some_and(|(_, arrived_at)| arrived_at <= stalled_since);
            let must_spill = stalled || is_held || is_backed_up || lane.is_waiting();
            let mut batches = if must_spill { lane.spill(all_fit || lane.is_behind) } else { Vec::new() };
            let had = lane.loaded_bytes();
            lane.trim(if is_held {
                0
            } else if lane.is_behind {
                lane_allowance
            } else {
                usize::MAX
            });
            if !lane.is_behind && lane.has_unloaded() {
                // Which batch a forgotten event is in is not known.
                let forgotten_from = (lane.loaded_bytes() < had).then(ControlNumber::default);
                let spilled_from = batches.first().and_then(|batch| batch.events.first()).map(|first| first.number);
                self.horizon = [self.horizon, forgotten_from, spilled_from].into_iter().flatten().min();
            }
            save.batches.append(&mut batches);
            if let Some(merge) = merging.take(lane.id) {
                retries.due |= !merging.is_past(merging.due_through);
                save.merges.push(merge);
            }
        });
        if is_held {
            self.forget_retries();
        }
        save.failures.append(&mut self.failures);
        self.is_backed_up = self.holds_older_events();
        self.unsettled_bytes = self.lanes.active().map(|state| state.lane.unsettled_bytes()).sum();
        self.bytes_to_save = 0;
    }

    /// Whether a new event of any lane would have to wait.
    fn holds_older_events(&self) -> bool {
        let holds_others = |state: &LaneState| self.link.is_strict || !state.lane.is_behind;
        let waits = |state: &LaneState| state.lane.is_waiting() && state.lane.has_unsent();
        self.is_retrying || self.lanes.active().any(|state| holds_others(state) && waits(state))
    }

    pub fn oldest_unsettled(&self) -> Option<ControlNumber> {
        self.lanes.active().filter_map(|state| state.lane.oldest_unsettled()).map(|(number, _)| number).min()
    }

    /// Adds what has changed to `save`, and lets go of the lanes and windows that have nothing more to do.
    pub fn record(&mut self, save: &mut Save, checkpoint: ControlNumber, now: Micros, flushes_windows: bool) {
        let mut is_draining = false;
        self.lanes.retain_active(
            |LaneState { lane, retries, held_keys, merging, is_paused, backpressure, aside_in_flight, .. }| {
                if merging.is_empty() && !lane.has_unsent() {
                    lane.held_by = None;
                }
                save.lanes.extend(lane.take_record(checkpoint));
                retries.note_saved();
                held_keys.note_saved(*aside_in_flight > 0);
                is_draining |= lane.is_waiting() || retries.has_work();
                let has_events = !lane.is_empty() || retries.has_work() || !merging.is_empty();
                backpressure.take_if(|_| !has_events);
                has_events || !held_keys.is_empty() || *is_paused
            },
        );
        self.link.health.backpressure =
            self.lanes.active().find_map(|state| state.backpressure.as_ref()?.cause.clone());
        save.retried.append(&mut self.retried);
        self.requests.drain(..).for_each(|progress| save.note_request(progress));
        self.windows.retain_active(|window| {
            save.windows.extend(window.take_record(self.id, now, flushes_windows));
            window.has_work()
        });
        save.health.extend(self.link.take_record(self.id, is_draining));
    }

    /// Whether the next retries wait only for the last ones' outcomes to be saved.
    pub fn retries_wait_for_save(&self) -> bool {
        self.retried.len() + self.requests.len() > 0 && self.lanes.active().any(|state| state.retries.waits_for_save())
    }
}
