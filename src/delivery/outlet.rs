//! One endpoint's lanes, and the choice of what it is sent next.
//!
//! Free lanes are merged by control number, which keeps the whole endpoint in order while no lane waits.
//! Waiting lanes and retries take turns, one event each. The two groups alternate, so neither starves the other.
//! A lane is in at most one of the two, and is moved when it is next looked at.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};
use std::sync::Arc;

use super::lane::Lane;
use super::link::Link;
use super::retries::Retries;
use super::window::Window;
use super::{Load, Loaded};
use crate::endpoint::Receipt;
use crate::model::{ControlNumber, Defect, EndpointId, EntityId, ErrorId, Event, LaneId, Micros, Outgoing};
use crate::store::{Failure, LaneRecord, Limit, Retried, Save, WindowRecord};

/// Enough for lapin to write in large pieces, and few enough to keep several batches in flight.
const BATCH: usize = 1024;
/// Memory for the stored events of all busy endpoints' waiting lanes, and of any one.
const LOADED_BYTES: usize = 8 << 20;
const LOADED_BYTES_PER_LANE: usize = 3 << 20;

struct Member {
    lane: Lane,
    /// Indexes of the windows that count this lane's events.
    windows: Vec<usize>,
    scheduled: bool,
    retries: Retries,
}

#[derive(Clone, Copy)]
enum Turn {
    Lane(usize),
    Retries(usize),
}

/// An event in flight.
struct Sent {
    lane: usize,
    /// Its entry in the error log, if it is a retry.
    error_id: Option<ErrorId>,
    bytes: usize,
}

pub struct Outlet {
    id: EndpointId,
    pub link: Link,
    members: Vec<Member>,
    by_entity: HashMap<EntityId, usize>,
    windows: Vec<Window>,
    free: BinaryHeap<Reverse<(ControlNumber, usize)>>,
    turns: VecDeque<Turn>,
    /// No turn can be taken before this, unless something else changes.
    turns_blocked_until: Micros,
    turn_is_next: bool,
    flight: VecDeque<Sent>,
    failures: Vec<Failure>,
    retried: Vec<Retried>,
    /// Memory held by events that are neither delivered nor stored, and the part that only a save can free.
    pub unsettled_bytes: usize,
    pub bytes_to_save: usize,
}

impl Outlet {
    pub fn new(id: EndpointId) -> Self {
        Self {
            id,
            link: Link::default(),
            members: Vec::new(),
            by_entity: HashMap::new(),
            windows: Vec::new(),
            free: BinaryHeap::new(),
            turns: VecDeque::new(),
            turns_blocked_until: 0,
            turn_is_next: false,
            flight: VecDeque::new(),
            failures: Vec::new(),
            retried: Vec::new(),
            unsettled_bytes: 0,
            bytes_to_save: 0,
        }
    }

    pub fn add_lane(&mut self, entity_id: EntityId, saved: Option<LaneRecord>) -> usize {
        let index = self.members.len();
        self.members.push(Member {
            lane: Lane::new(LaneId { endpoint_id: self.id, entity_id }, saved),
            windows: windows_of(entity_id, &self.windows),
            scheduled: false,
            retries: Retries::default(),
        });
        self.by_entity.insert(entity_id, index);
        self.schedule(index);
        index
    }

    pub fn lane(&self, entity_id: EntityId) -> Option<&Lane> {
        self.by_entity.get(&entity_id).map(|&index| &self.members[index].lane)
    }

    fn index(&mut self, entity_id: EntityId) -> usize {
        self.by_entity.get(&entity_id).copied().unwrap_or_else(|| self.add_lane(entity_id, None))
    }

    pub fn set_limits(&mut self, limits: &[Limit], saved: &mut Vec<WindowRecord>) {
        let id = self.id;
        let limits = || limits.iter().filter(|limit| limit.endpoint_id.is_none_or(|endpoint| endpoint == id));
        if limits().eq(self.windows.iter().map(|window| &window.limit)) {
            return;
        }
        self.forget_retries();
        let mut old: HashMap<_, _> = self.windows.drain(..).map(|window| (window.limit.id, window)).collect();
        for limit in limits() {
            let restore =
                || saved.extract_if(.., |record| (record.limit_id, record.endpoint_id) == (limit.id, id)).next();
            let mut window = old.remove(&limit.id).unwrap_or_else(move || Window::new(limit.clone(), { restore }()));
            (window.limit, window.in_flight) = (limit.clone(), 0);
            self.windows.push(window);
        }
        for member in &mut self.members {
            member.windows = windows_of(member.lane.id.entity_id, &self.windows);
            member.lane.held_by = None;
        }
        for sent in &self.flight {
            self.members[sent.lane].windows.iter().for_each(|&window| self.windows[window].send());
        }
        self.turns_blocked_until = 0;
    }

    pub fn accept(&mut self, entity_id: EntityId, event: Arc<Event>, defect: Option<&Defect>, now: Micros) {
        let index = self.index(entity_id);
        let lane = &mut self.members[index].lane;
        if lane.has_settled(event.number) {
            return;
        }
        if let Some(Defect { cause, unfilled_version }) = defect {
            let (lane, unfilled_version) = (lane.id, *unfilled_version);
            return self.log(Failure { lane, event, cause: cause.clone(), attempted: false, unfilled_version });
        }
        self.unsettled_bytes += event.weight();
        if lane.is_waiting() || self.link.is_held() {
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
        let member = &mut self.members[index];
        if member.scheduled || !member.lane.has_unsent() {
            return;
        }
        member.scheduled = true;
        match member.lane.next().filter(|_| !member.lane.is_waiting()) {
            Some(next) => self.free.push(Reverse((next.number, index))),
            None => self.join_turns(Turn::Lane(index)),
        }
    }

    fn reschedule(&mut self, index: usize) {
        self.members[index].scheduled = false;
        self.schedule(index);
    }

    fn join_turns(&mut self, turn: Turn) {
        self.turns.push_back(turn);
        self.turns_blocked_until = 0;
    }

    /// The next batch to send; empty if nothing can go now.
    pub fn dispatch(&mut self, now: Micros) -> Vec<Outgoing> {
        let room = self.link.room(self.flight.len()).min(BATCH);
        let mut batch = Vec::new();
        while batch.len() < room && self.link.has_room_for_bytes() {
            self.turn_is_next = !self.turn_is_next;
            let first = if self.turn_is_next { self.take_turn(now) } else { None };
            let Some(event) = first.or_else(|| self.take_free(now)).or_else(|| self.take_turn(now)) else { break };
            batch.push(event);
        }
        if self.link.is_on_probation() && self.flight.is_empty() && self.wanted_load().is_none() {
            self.link.clear_fault();
        }
        batch
    }

    fn take_free(&mut self, now: Micros) -> Option<Outgoing> {
        while let Some(Reverse((_, index))) = self.free.pop() {
            let can_go = !self.members[index].lane.is_waiting() && self.full_until(Turn::Lane(index), now).is_none();
            let event = if can_go { self.send(Turn::Lane(index), now) } else { None };
            self.reschedule(index);
            if event.is_some() {
                return event;
            }
        }
        None
    }

    fn take_turn(&mut self, now: Micros) -> Option<Outgoing> {
        if now < self.turns_blocked_until {
            return None;
        }
        let mut blocked_until = Micros::MAX;
        // A whole round without a send leaves the order as it was.
        for _ in 0..self.turns.len() {
            let turn = self.turns.pop_front()?;
            let full_until = self.full_until(turn, now);
            let event = if full_until.is_none() { self.send(turn, now) } else { None };
            match turn {
                Turn::Lane(index) => self.reschedule(index),
                Turn::Retries(index) if self.members[index].retries.is_empty() => {
                    self.members[index].retries.scheduled = false
                }
                Turn::Retries(_) => self.turns.push_back(turn),
            }
            if event.is_some() {
                return event;
            }
            blocked_until = blocked_until.min(full_until.unwrap_or(Micros::MAX));
        }
        self.turns_blocked_until = blocked_until;
        None
    }

    fn full_until(&mut self, turn: Turn, now: Micros) -> Option<Micros> {
        let (Turn::Lane(index) | Turn::Retries(index)) = turn;
        let member = &mut self.members[index];
        let (window, until) =
            member.windows.iter().find_map(|&window| Some((window, self.windows[window].full_until(now)?)))?;
        if matches!(turn, Turn::Lane(_)) {
            member.lane.held_by = Some(self.windows[window].limit.id).filter(|_| member.lane.has_unsent());
        }
        Some(until)
    }

    fn send(&mut self, turn: Turn, now: Micros) -> Option<Outgoing> {
        let (index, error_id, event) = match turn {
            Turn::Lane(index) => (index, None, self.members[index].lane.send()?),
            Turn::Retries(index) => {
                let (id, event) = self.members[index].retries.send()?;
                (index, Some(id), event)
            }
        };
        self.members[index].windows.iter().for_each(|&window| self.windows[window].send());
        self.flight.push_back(Sent { lane: index, error_id, bytes: event.weight() });
        self.link.sent(event.weight(), now);
        Some(Outgoing { event, entity_id: self.members[index].lane.id.entity_id, is_retry: error_id.is_some() })
    }

    /// Settles the oldest events in flight, and tells `confirmed` of each that left a lane for the endpoint.
    pub fn settle(&mut self, receipt: Receipt, now: Micros, mut confirmed: impl FnMut(&Event)) {
        let mut refused = receipt.refused.into_iter().peekable();
        for position in 0..receipt.settled {
            let Some(Sent { lane: index, error_id, .. }) = self.land(now) else { break };
            let cause = refused.next_if(|(refused, _)| *refused == position).map(|(_, cause)| cause);
            let member = &mut self.members[index];
            if let Some(id) = error_id {
                member.retries.note_outcome();
                self.retried.push(Retried { id, endpoint_id: self.id, cause });
                continue;
            }
            let (lane, held) = (member.lane.id, member.lane.unsettled_bytes());
            let Some(event) = member.lane.deliver() else { continue };
            self.unsettled_bytes -= held - member.lane.unsettled_bytes();
            match cause {
                Some(cause) => self.log(Failure { lane, event, cause, attempted: true, unfilled_version: None }),
                None => confirmed(&event),
            }
        }
        self.link.settled(receipt.settled, now);
    }

    /// Takes the oldest event out of flight and counts it in its windows.
    fn land(&mut self, now: Micros) -> Option<Sent> {
        let sent = self.flight.pop_front()?;
        let member = &mut self.members[sent.lane];
        self.link.landed(sent.bytes);
        if sent.error_id.is_some() {
            member.retries.land();
        }
        for &window in &member.windows {
            if self.windows[window].settle(now) {
                let description = &self.windows[window].limit.description;
                tracing::warn!(
                    "events to {} crossed the threshold of {description}; they are still sent",
                    self.link.name
                );
            }
        }
        self.turns_blocked_until = 0;
        Some(sent)
    }

    /// Makes everything in flight unsent again. Retries come back from the log.
    pub fn rewind(&mut self, now: Micros) {
        while self.land(now).is_some() {}
        self.members.iter_mut().for_each(|member| member.lane.rewind());
        for Reverse((_, index)) in std::mem::take(&mut self.free) {
            self.members[index].scheduled = false;
        }
        (0..self.members.len()).for_each(|index| self.schedule(index));
    }

    pub fn discard(&mut self, entity_id: EntityId, through: ControlNumber) {
        let index = self.index(entity_id);
        self.members[index].lane.discard(through);
        self.turns_blocked_until = 0;
    }

    pub fn note_retries_due(&mut self, entity_id: EntityId) {
        let index = self.index(entity_id);
        self.members[index].retries.due = true;
    }

    /// Drops the retries not yet sent, which may have been discarded or redirected since they were loaded.
    pub fn forget_retries(&mut self) {
        self.members.iter_mut().for_each(|member| member.retries.forget_queued());
    }

    /// What to read from the database next, with the bytes that its lane still has in hand.
    pub fn wanted_load(&self) -> Option<(usize, Load)> {
        let allowance = self.allowance();
        let wanted = self.members.iter().filter(|_| self.link.is_open()).filter_map(|member| {
            let lane = member.lane.id;
            if member.retries.wants_load() {
                return Some((0, Load::Retries { lane, most_bytes: allowance / 2 }));
            }
            let after = member.lane.wants_after(allowance)?;
            Some((member.lane.stored_bytes(), Load::Backlog { lane, after, most_bytes: allowance / 2 }))
        });
        wanted.min_by_key(|(in_hand, _)| *in_hand)
    }

    pub fn load(&mut self, entity_id: EntityId, loaded: Loaded) {
        let index = self.index(entity_id);
        let member = &mut self.members[index];
        match loaded {
            Loaded::Backlog(events) => member.lane.load(events),
            Loaded::Retries(events) => {
                member.retries.load(events);
                if !std::mem::replace(&mut member.retries.scheduled, true) {
                    self.join_turns(Turn::Retries(index));
                }
            }
        }
        self.turns_blocked_until = 0;
    }

    fn allowance(&self) -> usize {
        (self.link.share_of(LOADED_BYTES) / self.turns.len().max(1)).min(LOADED_BYTES_PER_LANE)
    }

    /// Moves the events of waiting and stalled lanes into `save`, and returns the oldest that stays unsettled.
    pub fn spill(&mut self, save: &mut Save, stalled_since: Micros) -> Option<ControlNumber> {
        for Member { lane, .. } in &mut self.members {
            let stalled = lane.oldest_unsettled().is_some_and(|(_, arrived_at)| arrived_at <= stalled_since);
            if stalled || lane.is_waiting() || self.link.is_held() {
                save.batches.append(&mut lane.spill());
            }
        }
        let waiting = self.members.iter().filter(|member| member.lane.is_waiting()).count();
        let allowance = self.allowance().min(LOADED_BYTES / waiting.max(1));
        self.members.iter_mut().for_each(|member| member.lane.trim(if self.link.is_held() { 0 } else { allowance }));
        if self.link.is_held() {
            self.forget_retries();
        }
        save.failures.append(&mut self.failures);
        self.unsettled_bytes = self.members.iter().map(|member| member.lane.unsettled_bytes()).sum();
        self.bytes_to_save = 0;
        self.members.iter().filter_map(|member| member.lane.oldest_unsettled()).map(|(number, _)| number).min()
    }

    pub fn record(&mut self, save: &mut Save, checkpoint: ControlNumber, now: Micros) {
        for member in &mut self.members {
            save.lanes.extend(member.lane.take_record(checkpoint));
            member.retries.note_saved();
        }
        save.retried.append(&mut self.retried);
        save.windows.extend(self.windows.iter_mut().filter_map(|window| window.take_record(self.id, now)));
        save.outlets.extend(self.link.take_record(self.id, !self.turns.is_empty()));
    }

    /// Whether the next retries wait only for the last ones' outcomes to be saved.
    pub fn retries_wait_for_save(&self) -> bool {
        !self.retried.is_empty() && self.members.iter().any(|member| member.retries.waits_for_save())
    }

    /// When a limit next makes room for a lane that could use it.
    pub fn wake_at(&self) -> Option<Micros> {
        let could_send =
            !self.turns.is_empty() && self.link.room(self.flight.len()) > 0 && self.link.has_room_for_bytes();
        could_send.then_some(self.turns_blocked_until)
    }

    pub fn is_idle(&self) -> bool {
        self.flight.is_empty()
    }
}

fn windows_of(entity_id: EntityId, windows: &[Window]) -> Vec<usize> {
    (0..windows.len())
        .filter(|&index| windows[index].limit.entity_id.is_none_or(|entity| entity == entity_id))
        .collect()
}
