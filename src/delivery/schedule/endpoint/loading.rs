//! What an endpoint's lanes read from the backlog and the error log.
//!
//! The lanes that are in step read together, whole batches in the order of their first numbers. A batch holds only
//! what was in memory at one time, so however many lanes there are, few batches reach across any one number.

use super::{EndpointSchedule, LOADED_BYTES, LOADED_BYTES_PER_LANE, LaneState};
use crate::delivery::schedule::Load;
use crate::model::{ControlNumber, EntityId, Micros};
use crate::store::{BatchesWanted, LoadedBatch, Resends, ResendsWanted, Stored};

/// A lane that is being merged reads no more while this much waits for a save.
const MERGED_BYTES: usize = 1 << 20;

impl EndpointSchedule {
    /// What to read from the database next, with the bytes that it still has in hand.
    pub fn wanted_load(&self, now: Micros) -> Option<(usize, Load)> {
        if !self.link.is_open() && !self.link.coalesces {
            return None;
        }
        let allowance = self.lane_allowance();
        let of_lanes = self.lanes.active().filter_map(|state| self.wanted_by(state, allowance, now));
        of_lanes.chain(self.wanted_in_step()).min_by_key(|(in_hand, _)| *in_hand)
    }

    fn wanted_by(&self, state: &LaneState, allowance: usize, now: Micros) -> Option<(usize, Load)> {
        let (lane, most_bytes) = (state.lane.id, allowance / 2);
        if state.retries.wants_load() && self.link.is_open() && !state.is_paused {
            // What is loaded takes no more changes, so under a limit it would grow stale.
            let room = state.windows.iter().map(|&window| self.windows[window].room(now)).min();
            let (most_merged, due_through) = (room.unwrap_or(u64::MAX).max(1), state.merging.due_through);
            return Some((0, Load::Retries(ResendsWanted { lane, most_bytes, most_merged, due_through })));
        }
        let is_wanted = self.link.is_open() || state.lane.next().is_none();
        // Merged events take more storage than batches do. Without any left, the next are merged once the last have gone.
        let has_storage = !self.lacks_storage || state.merging.is_empty();
        let has_room = !self.link.coalesces || self.bytes_to_save < MERGED_BYTES && has_storage;
        let after = state.lane.wants_after(allowance).filter(|_| state.lane.is_behind && is_wanted && has_room)?;
        Some((state.lane.loaded_bytes(), Load::Lane { lane, after, most_bytes }))
    }

    fn wanted_in_step(&self) -> Option<(usize, Load)> {
        let from = self.horizon.filter(|_| self.link.is_open())?;
        let can_go_on = self.in_step().any(|state| state.lane.next().is_some_and(|next| next.number < from));
        let in_hand = if can_go_on { self.in_step().map(|state| state.lane.loaded_bytes()).sum() } else { 0 };
        let allowance = self.allowance();
        (in_hand <= allowance / 2).then(|| {
            let behind = self.lanes.active().filter(|state| state.lane.is_behind);
            let except = behind.map(|state| state.lane.id.entity_id).collect();
            (in_hand, Load::Batches(BatchesWanted { endpoint_id: self.id, from, except, most_bytes: allowance / 3 }))
        })
    }

    pub(super) fn in_step(&self) -> impl Iterator<Item = &LaneState> {
        self.lanes.active().filter(|state| !state.lane.is_behind)
    }

    /// For all the lanes that are in step.
    pub(super) fn allowance(&self) -> usize {
        self.link.share_of(LOADED_BYTES).min(LOADED_BYTES_PER_LANE)
    }

    /// For each that is behind, or has retries.
    pub(super) fn lane_allowance(&self) -> usize {
        let loading = self.lanes.active().filter(|state| state.lane.is_behind || state.retries.has_work()).count();
        (self.link.share_of(LOADED_BYTES) / loading.max(1)).min(LOADED_BYTES_PER_LANE)
    }

    pub fn load_batches(&mut self, batches: Vec<LoadedBatch>) {
        let last_start = batches.last().and_then(|batch| batch.events.first());
        self.horizon = last_start.map(|first| ControlNumber(first.event.number.0 + 1));
        for LoadedBatch { entity_id, events } in batches {
            self.load_lane(entity_id, events);
        }
        if self.horizon.is_none() {
            let unloaded = self.in_step().filter(|it| it.lane.has_unloaded()).map(|it| it.lane.id.entity_id);
            unloaded.collect::<Vec<_>>().into_iter().for_each(|entity_id| self.load_lane(entity_id, Vec::new()));
        }
    }

    pub fn load_lane(&mut self, entity_id: EntityId, events: Vec<Stored>) {
        let index = self.index(entity_id);
        self.lanes[index].lane.load(events);
        self.schedule(index);
        self.unblock();
    }

    pub fn load_retries(&mut self, entity_id: EntityId, resends: Resends) {
        let index = self.index(entity_id);
        let state = &mut self.lanes[index];
        state.merging.note_loaded(&resends);
        state.held_keys.note_loaded();
        state.retries.load(resends);
        if !std::mem::replace(&mut state.retries.scheduled, true) {
            self.retry_turns.push_back(index);
        }
        self.unblock();
    }
}
