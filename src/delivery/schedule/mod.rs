//! Invariant: a `Save` holds a checkpoint only together with whatever settles the events before it. So each event
//! before a saved checkpoint is confirmed, in the backlog, in the error log or discarded.
//!
//! A save is written in one transaction, and its events count as stored from the moment it is taken. That is safe
//! because the daemon runs one database call at a time, and a failed one ends this state for good.
//!
//! The scheduler is pure: it takes events, receipts, limits and a monotonic time, and says what to send, store or
//! log. Endpoints, lanes and limit windows are kept in active sets, and a save lets go of those with nothing to do, so
//! its cost follows the ones that have work.

mod active_set;
mod backpressure;
#[cfg(test)]
mod cost;
mod endpoint;
mod held_keys;
mod lane;
mod link;
mod merging;
mod messages;
mod retries;
#[cfg(test)]
mod simulation;
mod window;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use self::active_set::ActiveSet;
use self::endpoint::EndpointSchedule;
pub use self::messages::{Load, Loaded, Notice, Report};
use self::window::SavedWindows;
use crate::model::{
    Boundary, Captured, ControlNumber, EndpointId, EntityId, Event, LaneId, Micros, Outgoing, Progress, Routed, SECOND,
    Traced,
};
use crate::store::trace::{Block, Fate};
use crate::store::{Config, EndpointRecord, LaneRecord, Limit, Save, Traffic, WindowRecord};

/// A lane whose events stay unconfirmed for this long moves to the backlog.
const STALL: Micros = 2 * SECOND;
/// Reading waits while any endpoint holds this much that is neither delivered nor stored.
const MOST_UNSETTLED_BYTES: usize = 5 << 20;
/// This much on its way to the backlog or the error log is saved before more is read.
const WORTH_A_SAVE: usize = 2 << 20;

#[derive(Default)]
pub struct Scheduler {
    endpoints: ActiveSet<EndpointId, EndpointSchedule>,
    /// As last configured, to tell what has changed.
    records: Vec<EndpointRecord>,
    limits: Vec<Limit>,
    /// As of the last save: how many endpoints had events in flight, and which were failing.
    busy: usize,
    failing: BTreeSet<EndpointId>,
    /// Endpoints whose tenant has spent its share of the storage. The schema has recorded their gap.
    cut_off: BTreeSet<EndpointId>,
    /// For the next save's trace: the changes, and the first and last number that each lane has dropped.
    traced: Vec<Traced>,
    dropped: HashMap<LaneId, (ControlNumber, ControlNumber)>,
    notices: Vec<Notice>,
    checkpoint: Boundary,
    /// The last number of the last transaction that was read whole.
    committed_through: ControlNumber,
    /// Passed by the reader, and not settled yet.
    boundaries: VecDeque<Boundary>,
    /// The first change whose documents are neither read nor stored.
    oldest_dirty: Option<ControlNumber>,
    /// Like the boundaries, how far backfills have got.
    progress: Vec<Progress>,
    traffic: Option<Traffic>,
    saved_windows: SavedWindows,
    /// Someone waits for the checkpoint to pass this, and may then read what the limits have counted.
    awaited: Option<ControlNumber>,
    /// As of the last configuration, and what has been saved since, before compression.
    storage_left: i64,
    stored_since: i64,
}

impl Scheduler {
    pub fn new(checkpoint: Boundary, lanes: Vec<LaneRecord>, windows: Vec<WindowRecord>) -> Self {
        let saved_windows = windows.into_iter().map(|record| ((record.limit_id, record.endpoint_id), record)).collect();
        let mut scheduler =
            Self { checkpoint, committed_through: checkpoint.control_number, saved_windows, ..Self::default() };
        for record in lanes {
            scheduler.endpoint(record.lane.endpoint_id).restore_lane(record);
        }
        scheduler
    }

    /// An endpoint that is not known, or no longer, gets a schedule that waits.
    fn index(&mut self, id: EndpointId) -> usize {
        let index = self.endpoints.index_or_insert(id, || EndpointSchedule::new(id));
        if !self.endpoints.is_active(index) {
            self.endpoints[index].link.other_busy_endpoints = self.busy;
        }
        index
    }

    fn endpoint(&mut self, id: EndpointId) -> &mut EndpointSchedule {
        let index = self.index(id);
        &mut self.endpoints[index]
    }

    pub fn configure(&mut self, config: &Config, now: Micros) {
        (self.storage_left, self.stored_since) = (config.storage_left, 0);
        if self.records != config.endpoints || self.limits != config.limits {
            self.apply_changes(config, now);
        }
        for discard in &config.discards {
            self.endpoint(discard.lane.endpoint_id).discard(discard.lane.entity_id, discard.through);
        }
        self.endpoints.for_each_active(|endpoint| {
            endpoint.forget_holds();
            endpoint.lacks_storage = config.storage_left <= 0 || config.cut_off.contains(&endpoint.id);
        });
        for &lane in &config.paused_lanes {
            self.endpoint(lane.endpoint_id).pause_lane(lane.entity_id);
        }
        for &lane in &config.merged_lanes {
            self.endpoint(lane.endpoint_id).note_merged(lane.entity_id);
        }
        for &id in &config.retrying {
            self.endpoint(id).note_retrying();
        }
        for held in &config.held_keys {
            self.endpoint(held.lane.endpoint_id).hold_keys(held.lane.entity_id, &held.keys);
        }
        self.cut_off.clone_from(&config.cut_off);
        for lane in &config.retries_due {
            self.endpoint(lane.endpoint_id).note_retries_due(lane.entity_id);
        }
    }

    fn apply_changes(&mut self, config: &Config, now: Micros) {
        let limits_changed = self.limits != config.limits;
        self.limits.clone_from(&config.limits);
        let records = std::mem::replace(&mut self.records, config.endpoints.clone());
        let mut earlier: BTreeMap<_, _> = records.into_iter().map(|record| (record.id, record)).collect();
        for record in &config.endpoints {
            if earlier.remove(&record.id).as_ref() != Some(record) || limits_changed {
                let index = self.index(record.id);
                let endpoint = &mut self.endpoints[index];
                endpoint.link.configure(Some(record));
                endpoint.set_limits(&config.limits, &mut self.saved_windows, now);
            }
        }
        for removed in earlier.into_keys() {
            self.endpoint(removed).link.configure(None);
        }
    }

    pub fn forget_retries(&mut self) {
        self.endpoints.for_each_active(EndpointSchedule::forget_retries);
    }

    pub fn has_room(&self) -> bool {
        let has_room = |endpoint: &EndpointSchedule| endpoint.unsettled_bytes < MOST_UNSETTLED_BYTES;
        self.stored_since < self.storage_left && !self.has_much_to_save() && self.endpoints.active().all(has_room)
    }

    fn has_much_to_save(&self) -> bool {
        self.endpoints.active().map(|endpoint| endpoint.bytes_to_save).sum::<usize>() >= WORTH_A_SAVE
            || self.traced.len() * size_of::<Traced>() >= WORTH_A_SAVE
    }

    /// Whether the budget may have run out since the last configuration, which only a new one can tell.
    pub fn wants_config(&self) -> bool {
        (1..=self.stored_since).contains(&self.storage_left)
    }

    pub fn accept(&mut self, captured: Captured, now: Micros) {
        for Routed { lane, event, defect } in captured.events {
            if self.cut_off.contains(&lane.endpoint_id) {
                self.dropped.entry(lane).or_insert((event.number, event.number)).1 = event.number;
            } else {
                self.endpoint(lane.endpoint_id).accept(lane.entity_id, event, defect.as_deref(), now);
            }
        }
        for (lane, number) in captured.turns.into_iter().flat_map(|turn| turn.lanes) {
            self.endpoint(lane.endpoint_id).skip_coalescing_wait(lane.entity_id, number);
        }
        self.traced.extend(captured.traced);
        self.awaited = captured.wait_barrier.or(self.awaited);
        self.committed_through = captured.boundary.map_or(self.committed_through, |boundary| boundary.control_number);
        self.boundaries.extend(captured.boundary);
        self.progress.extend(captured.chunks.into_iter().map(|chunk| chunk.progress));
    }

    pub fn dispatch(&mut self, now: Micros, mut send: impl FnMut(EndpointId, Vec<Outgoing>)) {
        // A burst to many endpoints must not wait for a save to be shared out.
        let others = self.endpoints.active().filter(|endpoint| endpoint.is_busy()).count().saturating_sub(1);
        self.endpoints.for_each_active(|endpoint| {
            let id = endpoint.id;
            endpoint.link.other_busy_endpoints = endpoint.link.other_busy_endpoints.max(others);
            std::iter::repeat_with(|| endpoint.dispatch(self.committed_through, now))
                .take_while(|batch| !batch.is_empty())
                .for_each(|batch| send(id, batch));
            self.notices.append(&mut endpoint.notices);
        });
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// `confirmed` hears of each event that an endpoint took from its lane.
    pub fn report(&mut self, id: EndpointId, report: Report, now: Micros, mut confirmed: impl FnMut(&Event)) {
        let index = self.index(id);
        let endpoint = &mut self.endpoints[index];
        let confirmed = |event: &Event| {
            let traffic = self.traffic.get_or_insert_default();
            let latency = now.saturating_sub(event.committed_at).max(0);
            (traffic.events, traffic.latency_most) = (traffic.events + 1, traffic.latency_most.max(latency));
            traffic.latency_sum += latency as f64;
            confirmed(event);
        };
        match report {
            Report::Connected { capacity } => endpoint.link.connected(capacity),
            Report::Settled(receipt) => endpoint.settle(receipt, now, confirmed),
            Report::Blocked(reason) => endpoint.link.health.blocked(reason),
            Report::Disconnected(fault) => {
                endpoint.link.disconnected(fault);
                endpoint.rewind(now);
            }
        }
        self.notices.append(&mut endpoint.notices);
    }

    pub fn name(&self, id: EndpointId) -> &str {
        self.endpoints.get(&id).map_or("", |endpoint| &endpoint.link.name)
    }

    /// How many events the endpoint was sent, and how many of those are no longer in flight.
    pub fn sent_and_completed(&self, id: EndpointId) -> (usize, usize) {
        self.endpoints.get(&id).map(EndpointSchedule::sent_and_completed).unwrap_or_default()
    }

    /// Whether the lane holds nothing up to this number.
    pub fn is_past(&self, lane: LaneId, number: ControlNumber) -> bool {
        self.endpoints.get(&lane.endpoint_id).is_none_or(|endpoint| endpoint.is_past(lane.entity_id, number))
    }

    pub fn wanted_load(&self, now: Micros) -> Option<Load> {
        self.endpoints
            .active()
            .filter_map(|endpoint| endpoint.wanted_load(now))
            .min_by_key(|(in_hand, _)| *in_hand)
            .map(|(_, load)| load)
    }

    /// Answers `wanted_load`. No save may be taken in between.
    pub fn load(&mut self, loaded: Loaded) {
        match loaded {
            Loaded::Batches(batches, wanted) => self.endpoint(wanted.endpoint_id).load_batches(batches),
            Loaded::Lane(lane, events) => self.endpoint(lane.endpoint_id).load_lane(lane.entity_id, events),
            Loaded::Retries(lane, events) => self.endpoint(lane.endpoint_id).load_retries(lane.entity_id, events),
        }
    }

    /// Keeps the checkpoint before this change.
    pub fn hold_checkpoint(&mut self, oldest_dirty: Option<ControlNumber>) {
        self.oldest_dirty = oldest_dirty;
    }

    pub fn wants_save(&self) -> bool {
        self.has_much_to_save() || self.endpoints.active().any(EndpointSchedule::retries_wait_for_save)
    }

    pub fn take_save(&mut self, now: Micros) -> Save {
        // When many endpoints stall together, they take a save each.
        self.save(now, |save| if save.bytes() < MOST_UNSETTLED_BYTES { now - STALL } else { Micros::MIN })
    }

    /// A restart does not bring a backfill's events again, so those still in memory go to the backlog.
    pub fn take_last_save(&mut self, now: Micros) -> Save {
        self.awaited = Some(ControlNumber::default());
        let stalled_since = if self.progress.is_empty() { now - STALL } else { now };
        self.save(now, |_| stalled_since)
    }

    fn save(&mut self, now: Micros, stalled_since: impl Fn(&Save) -> Micros) -> Save {
        let (trace, fates) = (Block::split(&self.traced), self.dropped.drain().map(Fate::discarded).collect());
        let mut save = Save { traffic: self.traffic.take(), trace, fates, ..Save::default() };
        self.traced.clear();
        self.busy = self.endpoints.active().filter(|endpoint| endpoint.has_in_flight()).count();
        self.endpoints.for_each_active(|endpoint| {
            endpoint.link.other_busy_endpoints = self.busy - usize::from(endpoint.has_in_flight());
            let stalled_since = stalled_since(&save);
            endpoint.spill(&mut save, stalled_since);
        });
        self.stored_since += save.bytes() as i64;
        self.advance_checkpoint(&mut save);
        let flushes_windows = self.awaited.is_some();
        self.awaited.take_if(|barrier| *barrier <= self.checkpoint.control_number);
        self.endpoints.retain_active(|endpoint| {
            endpoint.record(&mut save, self.checkpoint.control_number, now, flushes_windows);
            if endpoint.link.shown_trouble().is_some() {
                self.failing.insert(endpoint.id);
            } else {
                self.failing.remove(&endpoint.id);
            }
            endpoint.has_work()
        });
        save
    }

    /// To the last commit before the oldest event that is neither confirmed nor stored; and backfills likewise.
    fn advance_checkpoint(&mut self, save: &mut Save) {
        let unsettled = self.endpoints.active().filter_map(EndpointSchedule::oldest_unsettled).min();
        for progress in self.progress.extract_if(.., |it| unsettled.is_none_or(|oldest| it.through < oldest)) {
            save.backfills.retain(|earlier| earlier.id != progress.id);
            save.backfills.push(progress);
        }
        let unsettled = unsettled.into_iter().chain(self.oldest_dirty).min();
        let settled =
            self.boundaries.partition_point(|boundary| unsettled.is_none_or(|oldest| boundary.control_number < oldest));
        save.checkpoint = self.boundaries.drain(..settled).next_back();
        self.checkpoint = save.checkpoint.unwrap_or(self.checkpoint);
    }

    /// When `dispatch` may find more to send although nothing else has happened.
    pub fn wake_at(&self) -> Option<Micros> {
        self.endpoints.active().filter_map(EndpointSchedule::wake_at).min()
    }

    /// Whether any endpoint, even a paused one, may have one of the entity's events up to this number in memory.
    pub fn may_hold(&self, entity_id: EntityId, number: ControlNumber) -> bool {
        self.endpoints.all_indexes().any(|index| self.endpoints[index].may_hold(entity_id, number))
    }

    pub fn nothing_in_flight(&self) -> bool {
        !self.endpoints.active().any(EndpointSchedule::has_in_flight)
    }

    /// The first thing that is wrong, for the service's status line.
    pub fn trouble(&self) -> Option<String> {
        let failing = |id| {
            let link = &self.endpoints.get(id)?.link;
            Some(format!("endpoint {} is failing: {}", link.name, link.shown_trouble()?))
        };
        let full = (self.storage_left <= 0).then(|| "not reading: the storage budget is spent".into());
        full.or_else(|| self.failing.iter().find_map(failing))
    }
}
