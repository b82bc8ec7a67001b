//! One endpoint's schedule: its lanes, its limits and what it has in flight.
//!
//! Invariant: a lane with unsent events is in `ready` or `blocked`, under a number that is no higher than its next
//! event's; or it is in step, and its next event is in the backlog at or above `horizon`. So the lowest number in `ready`,
//! if it is below the horizon, is the oldest event that may go. A lane is *in step* unless it `is_behind`.

mod dispatch;
mod loading;
mod saving;
mod settle;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;

use super::Notice;
use super::active_set::ActiveSet;
use super::backpressure::Backpressure;
use super::held_keys::HeldKeys;
use super::lane::Lane;
use super::link::Link;
use super::merging::Merging;
use super::retries::Retries;
use super::window::{SavedWindows, Window};
use crate::model::{ControlNumber, EndpointId, EntityId, Event, KeyHash, LaneId, LimitId, Micros, Outgoing};
use crate::store::{Failure, FailureReason, HeldKey, LaneRecord, Limit, Origin, RequestProgress, Retried};

struct LaneState {
    lane: Lane,
    /// Indexes of the windows that count this lane's events.
    windows: Vec<usize>,
    scheduled: bool,
    retries: Retries,
    held_keys: HeldKeys,
    merging: Merging,
    is_paused: bool,
    backpressure: Option<Backpressure>,
    /// Of all kinds, and those among them that are only being put aside.
    in_flight: usize,
    aside_in_flight: usize,
}

/// Memory for the stored events of all busy endpoints' waiting lanes, and of any one or of all that are in step.
const LOADED_BYTES: usize = 8 << 20;
const LOADED_BYTES_PER_LANE: usize = 3 << 20;

/// An event in flight.
struct Sent {
    lane: usize,
    /// If it is sent beside the lane.
    retry: Option<Box<(Origin, Arc<Event>)>>,
    /// If it only keeps its place in the flight, on its way to wait behind this key.
    behind: Option<KeyHash>,
    /// By its lane's limits.
    is_counted: bool,
    bytes: usize,
}

#[derive(Default)]
pub struct EndpointSchedule {
    pub id: EndpointId,
    pub link: Link,
    lanes: ActiveSet<EntityId, LaneState>,
    windows: ActiveSet<LimitId, Window>,
    ready: BinaryHeap<Reverse<(ControlNumber, usize)>>,
    /// Every batch that the lanes in step have yet to load starts at or above this. `None` if they have none.
    horizon: Option<ControlNumber>,
    /// The stream has brought all of its events up to here. After a restart the backlog may hold later ones, which wait.
    received_through: ControlNumber,
    /// Lanes that cannot go before `blocked_until`, unless something else changes.
    blocked: Vec<usize>,
    blocked_until: Micros,
    /// Lanes with retries in hand, which take turns. Likewise.
    retry_turns: VecDeque<usize>,
    retries_blocked_until: Micros,
    retry_is_next: bool,
    /// Older events wait, so new ones of any lane go to the backlog too.
    is_backed_up: bool,
    /// In strict order: an event is being retried, and how many must go singly because their bundle was refused.
    is_retrying: bool,
    singles: usize,
    /// The start of a transaction whose end has yet to be read or loaded. It counts as in flight.
    open_bundle: Vec<Outgoing>,
    flight: VecDeque<Sent>,
    failures: Vec<Failure>,
    retried: Vec<Retried>,
    requests: Vec<RequestProgress>,
    /// How many events have left `flight`.
    completed: usize,
    pub notices: Vec<Notice>,
    pub lacks_storage: bool,
    /// Memory held by events that are neither delivered nor stored, and the part that only a save can free.
    pub unsettled_bytes: usize,
    pub bytes_to_save: usize,
}

impl EndpointSchedule {
    pub fn new(id: EndpointId) -> Self {
        Self { id, ..Self::default() }
    }

    pub fn restore_lane(&mut self, saved: LaneRecord) {
        let index = self.index(saved.lane.entity_id);
        self.lanes[index].lane = Lane::new(saved.lane, Some(saved));
        if self.lanes[index].lane.has_unloaded() {
            (self.horizon, self.is_backed_up) = (Some(ControlNumber::default()), true);
        }
    }

    /// Whether the lane holds nothing up to this number.
    pub fn is_past(&self, entity_id: EntityId, number: ControlNumber) -> bool {
        self.lanes.get(&entity_id).is_none_or(|it| it.lane.is_past(number) && it.merging.is_past(number))
    }

    pub fn may_hold(&self, entity_id: EntityId, number: ControlNumber) -> bool {
        !self.is_past(entity_id, number) || self.lanes.get(&entity_id).is_some_and(|it| it.retries.has_work())
    }

    fn index(&mut self, entity_id: EntityId) -> usize {
        self.lanes.index_or_insert(entity_id, || LaneState {
            lane: Lane::new(LaneId { endpoint_id: self.id, entity_id }, None),
            windows: windows_of(entity_id, &self.windows),
            scheduled: false,
            retries: Retries::default(),
            held_keys: HeldKeys::default(),
            merging: Merging::default(),
            is_paused: false,
            backpressure: None,
            in_flight: 0,
            aside_in_flight: 0,
        })
    }

    pub fn set_limits(&mut self, limits: &[Limit], saved: &mut SavedWindows, now: Micros) {
        let id = self.id;
        let limits = || limits.iter().filter(|limit| limit.endpoint_id.is_none_or(|endpoint| endpoint == id));
        if limits().eq(self.windows.all_indexes().map(|index| &self.windows[index].limit)) {
            return;
        }
        self.forget_retries();
        let old = std::mem::take(&mut self.windows).into_members();
        let mut old: HashMap<_, _> = old.map(|window| (window.limit.id, window)).collect();
        for limit in limits() {
            let restore = || Window::new(limit.clone(), saved.remove(&(limit.id, id)), now);
            let mut window = old.remove(&limit.id).unwrap_or_else(restore);
            (window.limit, window.in_flight) = (limit.clone(), 0);
            self.windows.index_or_insert(limit.id, || window);
        }
        for index in self.lanes.all_indexes() {
            let state = &mut self.lanes[index];
            state.windows = windows_of(state.lane.id.entity_id, &self.windows);
            state.lane.held_by = None;
        }
        for sent in self.flight.iter().filter(|sent| sent.is_counted) {
            self.lanes[sent.lane].windows.iter().for_each(|&window| self.windows[window].send());
        }
        self.unblock();
    }

    pub fn accept(&mut self, entity_id: EntityId, event: Arc<Event>, defect: Option<&str>, now: Micros) {
        let index = self.index(entity_id);
        let lane = &mut self.lanes[index].lane;
        if defect.is_none() {
            self.received_through = event.number;
        }
        if lane.has_settled(event.number) {
            return;
        }
        if let Some(cause) = defect {
            let lane = lane.id;
            return self.log(Failure { lane, event, reason: FailureReason::Unfit(cause.into()) });
        }
        self.unsettled_bytes += event.weight();
        if lane.is_waiting() || self.is_backed_up || self.link.is_unavailable() {
            self.bytes_to_save += event.weight();
        }
        lane.push(event, now);
        self.schedule(index);
    }

    fn log(&mut self, failure: Failure) {
        self.unsettled_bytes += failure.event.weight();
        self.bytes_to_save += failure.event.weight();
        self.failures.push(failure);
    }

    fn schedule(&mut self, index: usize) {
        let LaneState { lane, scheduled, .. } = &mut self.lanes[index];
        if !*scheduled && lane.has_unsent() && (lane.is_behind || lane.next().is_some()) {
            *scheduled = true;
            self.ready.push(Reverse((lane.next_number(), index)));
        }
    }

    fn reschedule(&mut self, index: usize) {
        self.lanes[index].scheduled = false;
        self.schedule(index);
    }

    /// For when a lane's next event is an earlier one again.
    fn reschedule_all(&mut self) {
        let ready = std::mem::take(&mut self.ready).into_iter().map(|Reverse((_, index))| index);
        ready.chain(std::mem::take(&mut self.blocked)).for_each(|index| self.lanes[index].scheduled = false);
        for index in self.lanes.active_indexes().to_vec() {
            self.reschedule(index);
        }
    }

    /// Something has changed that may let a lane or a retry go.
    fn unblock(&mut self) {
        (self.blocked_until, self.retries_blocked_until) = (0, 0);
    }

    pub fn discard(&mut self, entity_id: EntityId, through: ControlNumber) {
        let index = self.index(entity_id);
        self.lanes[index].lane.discard(through);
        self.schedule(index);
        self.unblock();
    }

    /// More is read only once the events up to this number have gone, so they do not wait to be merged.
    pub fn skip_coalescing_wait(&mut self, entity_id: EntityId, number: ControlNumber) {
        if self.link.coalesces {
            let index = self.index(entity_id);
            let LaneState { merging, retries, .. } = &mut self.lanes[index];
            (merging.due_through, retries.due) = (merging.due_through.max(number), true);
        }
    }

    pub fn note_retries_due(&mut self, entity_id: EntityId) {
        let index = self.index(entity_id);
        self.lanes[index].retries.due = true;
    }

    /// Until the configuration says otherwise, the store has nothing that holds a lane or the endpoint.
    pub fn forget_holds(&mut self) {
        self.is_retrying = self.link.is_strict && self.has_unsaved_refusal();
        self.lanes.for_each_active(|state| {
            (state.is_paused, state.merging.has_stored) = (false, false);
            state.held_keys.replace(&[]);
        });
        self.unblock();
    }

    fn has_unsaved_refusal(&self) -> bool {
        self.failures.iter().any(|failure| matches!(failure.reason, FailureReason::Refused(_)))
    }

    pub fn note_retrying(&mut self) {
        self.is_retrying = true;
    }

    pub fn pause_lane(&mut self, entity_id: EntityId) {
        let index = self.index(entity_id);
        self.lanes[index].is_paused = true;
    }

    pub fn note_merged(&mut self, entity_id: EntityId) {
        let index = self.index(entity_id);
        self.lanes[index].merging.has_stored = true;
    }

    pub fn hold_keys(&mut self, entity_id: EntityId, keys: &[HeldKey]) {
        let index = self.index(entity_id);
        self.lanes[index].held_keys.replace(keys);
        self.unblock();
    }

    /// Drops the retries not yet sent, which may have been discarded or redirected since they were loaded.
    pub fn forget_retries(&mut self) {
        self.lanes.for_each_active(|state| state.retries.forget_queued());
    }

    /// How many events it has sent, and how many of those are no longer in flight.
    pub fn sent_and_completed(&self) -> (usize, usize) {
        (self.completed + self.flight.len(), self.completed)
    }

    pub fn has_in_flight(&self) -> bool {
        self.flight.len() > self.open_bundle.len()
    }

    /// Whether it has events in flight, or is about to.
    pub fn is_busy(&self) -> bool {
        self.has_in_flight() || (self.unsettled_bytes > 0 && !self.link.is_unavailable())
    }

    /// Asked after a save. An unavailable endpoint has then stored everything, and can only wait to be told something.
    pub fn has_work(&self) -> bool {
        let is_parked = self.link.is_unavailable() && !self.link.is_open() && !self.link.coalesces;
        let has_unsent = !self.lanes.active_indexes().is_empty() || self.is_retrying;
        let has_unsaved = !self.windows.active_indexes().is_empty();
        self.has_in_flight() || has_unsaved || self.link.is_half_open() || (has_unsent && !is_parked)
    }
}

fn windows_of(entity_id: EntityId, windows: &ActiveSet<LimitId, Window>) -> Vec<usize> {
    windows
        .all_indexes()
        .filter(|&index| windows[index].limit.entity_id.is_none_or(|entity| entity == entity_id))
        .collect()
}
