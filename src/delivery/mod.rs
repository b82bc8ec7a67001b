//! Lanes, limits, the backlog and the error log. Only `courier` does I/O; the rest takes the time as an argument.
//!
//! Invariant: a `Save` holds a checkpoint only together with whatever settles the events before it, and is
//! written in one transaction. Events count as stored from the moment their `Save` is taken. That is safe
//! because the daemon runs one database call at a time, and a failed one ends this state for good.

mod courier;
mod lane;
mod link;
mod outlet;
mod retries;
#[cfg(test)]
mod simulation;
mod window;

use std::collections::{BTreeMap, VecDeque};

pub use courier::{Couriers, Report};

use self::outlet::Outlet;
use crate::model::{
    Boundary, Captured, ControlNumber, EndpointId, ErrorId, Event, LaneId, Micros, Outgoing, Progress, Routed, SECOND,
};
use crate::store::{LaneRecord, Orders, Save, Stored, Traffic, WindowRecord};

/// A lane whose events stay unconfirmed for this long moves to the backlog.
const STALL: Micros = 2 * SECOND;
/// Reading waits while any endpoint holds this much that is neither delivered nor stored.
const MOST_UNSETTLED_BYTES: usize = 5 << 20;
/// This much on its way to the backlog or the error log is saved before more is read.
const WORTH_A_SAVE: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Load {
    Backlog { lane: LaneId, after: ControlNumber, most_bytes: usize },
    Retries { lane: LaneId, most_bytes: usize },
}

#[derive(Debug)]
pub enum Loaded {
    Backlog(Vec<Stored>),
    Retries(Vec<(ErrorId, Event)>),
}

pub struct Delivery {
    outlets: BTreeMap<EndpointId, Outlet>,
    checkpoint: Boundary,
    /// Passed by the reader, and not settled yet.
    boundaries: VecDeque<Boundary>,
    /// Likewise, how far backfills have got.
    progress: Vec<Progress>,
    traffic: Option<Traffic>,
    saved_windows: Vec<WindowRecord>,
    /// As of the last orders, and what has been saved since, before compression.
    storage_left: i64,
    stored_since: i64,
}

impl Delivery {
    pub fn new(checkpoint: Boundary, lanes: Vec<LaneRecord>, saved_windows: Vec<WindowRecord>) -> Self {
        let (outlets, boundaries, progress, traffic) = Default::default();
        let mut delivery = Self {
            outlets,
            checkpoint,
            boundaries,
            progress,
            traffic,
            saved_windows,
            storage_left: 0,
            stored_since: 0,
        };
        for record in lanes {
            delivery.outlet(record.lane.endpoint_id).add_lane(record.lane.entity_id, Some(record));
        }
        delivery
    }

    /// An endpoint that is not known, or no longer, gets an outlet that waits.
    fn outlet(&mut self, id: EndpointId) -> &mut Outlet {
        self.outlets.entry(id).or_insert_with(|| Outlet::new(id))
    }

    pub fn obey(&mut self, orders: &Orders) {
        (self.storage_left, self.stored_since) = (orders.storage_left, 0);
        orders.endpoints.iter().for_each(|endpoint| _ = self.outlet(endpoint.id));
        for (id, outlet) in &mut self.outlets {
            outlet.link.configure(orders.endpoints.iter().find(|endpoint| endpoint.id == *id));
            outlet.set_limits(&orders.limits, &mut self.saved_windows);
        }
        for discard in &orders.discards {
            self.outlet(discard.lane.endpoint_id).discard(discard.lane.entity_id, discard.through);
        }
        for lane in &orders.retries_due {
            self.outlet(lane.endpoint_id).note_retries_due(lane.entity_id);
        }
    }

    pub fn forget_retries(&mut self) {
        self.outlets.values_mut().for_each(Outlet::forget_retries);
    }

    pub fn has_room(&self) -> bool {
        let has_room = |outlet: &Outlet| outlet.unsettled_bytes < MOST_UNSETTLED_BYTES;
        self.stored_since < self.storage_left && !self.has_much_to_save() && self.outlets.values().all(has_room)
    }

    fn has_much_to_save(&self) -> bool {
        self.outlets.values().map(|outlet| outlet.bytes_to_save).sum::<usize>() >= WORTH_A_SAVE
    }

    /// Whether the budget may have run out since the last orders, which only new ones can tell.
    pub fn wants_orders(&self) -> bool {
        (1..=self.stored_since).contains(&self.storage_left)
    }

    pub fn accept(&mut self, captured: Captured, now: Micros) {
        for Routed { lane, event, defect } in captured.events {
            self.outlet(lane.endpoint_id).accept(lane.entity_id, event, defect.as_deref(), now);
        }
        self.boundaries.extend(captured.boundary);
        self.progress.extend(captured.chunks.into_iter().map(|chunk| chunk.progress));
    }

    pub fn dispatch(&mut self, now: Micros, mut send: impl FnMut(EndpointId, Vec<Outgoing>)) {
        for (id, outlet) in &mut self.outlets {
            std::iter::repeat_with(|| outlet.dispatch(now))
                .take_while(|batch| !batch.is_empty())
                .for_each(|batch| send(*id, batch));
        }
    }

    /// `confirmed` hears of each event that an endpoint took from its lane.
    pub fn report(&mut self, id: EndpointId, report: Report, now: Micros, mut confirmed: impl FnMut(&Event)) {
        let outlet = self.outlets.entry(id).or_insert_with(|| Outlet::new(id));
        let confirmed = |event: &Event| {
            let (traffic, latency) = (self.traffic.get_or_insert_default(), (now - event.committed_at).max(0));
            (traffic.events, traffic.latency_most) = (traffic.events + 1, traffic.latency_most.max(latency));
            traffic.latency_sum += latency as f64;
            confirmed(event);
        };
        match report {
            Report::Connected { capacity } => outlet.link.connected(capacity),
            Report::Settled(receipt) => outlet.settle(receipt, now, confirmed),
            Report::Blocked(reason) => outlet.link.blocked(reason),
            Report::Disconnected(fault) => {
                outlet.link.disconnected(fault.map(|fault| fault.0));
                outlet.rewind(now);
            }
        }
    }

    pub fn name(&self, id: EndpointId) -> &str {
        self.outlets.get(&id).map_or("", |outlet| &outlet.link.name)
    }

    /// Whether the lane holds nothing up to this number.
    pub fn is_past(&self, lane: LaneId, number: ControlNumber) -> bool {
        self.outlets
            .get(&lane.endpoint_id)
            .and_then(|outlet| outlet.lane(lane.entity_id))
            .is_none_or(|lane| lane.is_past(number))
    }

    pub fn wanted_load(&self) -> Option<Load> {
        self.outlets.values().filter_map(Outlet::wanted_load).min_by_key(|(in_hand, _)| *in_hand).map(|(_, load)| load)
    }

    /// Answers `wanted_load`. No save may be taken in between.
    pub fn load(&mut self, lane: LaneId, loaded: Loaded) {
        self.outlet(lane.endpoint_id).load(lane.entity_id, loaded);
    }

    pub fn wants_save(&self) -> bool {
        self.has_much_to_save() || self.outlets.values().any(Outlet::retries_wait_for_save)
    }

    pub fn take_save(&mut self, now: Micros) -> Save {
        // When many endpoints stall together, they take a save each.
        self.save(now, |save| if save.bytes() < MOST_UNSETTLED_BYTES { now - STALL } else { Micros::MIN })
    }

    /// A replay does not bring a backfill's events again, so those still in memory go to the backlog.
    pub fn take_last_save(&mut self, now: Micros) -> Save {
        let stalled_since = if self.progress.is_empty() { now - STALL } else { now };
        self.save(now, |_| stalled_since)
    }

    fn save(&mut self, now: Micros, stalled_since: impl Fn(&Save) -> Micros) -> Save {
        let mut save = Save { traffic: self.traffic.take(), ..Save::default() };
        let busy = self.outlets.values().filter(|outlet| !outlet.is_idle()).count();
        let spill = |outlet: &mut Outlet| {
            outlet.link.rivals = busy - usize::from(!outlet.is_idle());
            let stalled_since = stalled_since(&save);
            outlet.spill(&mut save, stalled_since)
        };
        let unsettled = self.outlets.values_mut().filter_map(spill).min();
        for progress in self.progress.extract_if(.., |it| unsettled.is_none_or(|oldest| it.through < oldest)) {
            save.backfills.retain(|earlier| earlier.id != progress.id);
            save.backfills.push(progress);
        }
        self.stored_since += save.bytes() as i64;
        let settled =
            self.boundaries.partition_point(|boundary| unsettled.is_none_or(|oldest| boundary.control_number < oldest));
        save.checkpoint = self.boundaries.drain(..settled).next_back();
        self.checkpoint = save.checkpoint.unwrap_or(self.checkpoint);
        for outlet in self.outlets.values_mut() {
            outlet.record(&mut save, self.checkpoint.control_number, now);
        }
        save
    }

    /// When `dispatch` may find more to send although nothing else has happened.
    pub fn wake_at(&self) -> Option<Micros> {
        self.outlets.values().filter_map(Outlet::wake_at).min()
    }

    pub fn nothing_in_flight(&self) -> bool {
        self.outlets.values().all(Outlet::is_idle)
    }

    /// The first thing that is wrong, for the service's status line.
    pub fn trouble(&self) -> Option<String> {
        let failing =
            |outlet: &Outlet| Some(format!("endpoint {} is failing: {}", outlet.link.name, outlet.link.trouble()?));
        let full = (self.storage_left <= 0).then(|| "not reading: the storage budget is spent".into());
        full.or_else(|| self.outlets.values().find_map(failing))
    }
}
