//! What is sent beside one lane: its entries of the error log that are due, and events that are moved or replayed.
//!
//! The store offers an event until its outcome is saved, so more are loaded only when none is queued, in flight or
//! unsaved. A request's progress covers all before it, so whenever one in flight is lost, those queued must go too.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::{Event, Kind};
use crate::store::{Origin, RequestKind, Resends};

#[derive(Default)]
pub struct Retries {
    queued: VecDeque<(Origin, Arc<Event>)>,
    /// The store has more, as far as is known.
    pub due: bool,
    /// They have a place among the turns.
    pub scheduled: bool,
    in_flight: usize,
    unsaved: usize,
}

impl Retries {
    pub fn wants_load(&self) -> bool {
        self.due && self.queued.len() + self.in_flight + self.unsaved == 0
    }

    pub fn has_work(&self) -> bool {
        self.due || self.queued.len() + self.in_flight + self.unsaved > 0
    }

    pub fn waits_for_save(&self) -> bool {
        self.unsaved > 0 && self.queued.len() + self.in_flight == 0
    }

    pub fn load(&mut self, Resends { events, may_have_more }: Resends) {
        self.due = may_have_more;
        self.queued.extend(events);
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    pub fn next_is_merged(&self) -> bool {
        matches!(self.queued.front(), Some((Origin::Request(_, RequestKind::Merged { .. }), _)))
    }

    pub fn next_is_merged_truncate(&self) -> bool {
        self.next_is_merged() && self.queued.front().is_some_and(|(_, event)| event.kind == Kind::Truncated)
    }

    pub fn send(&mut self) -> Option<(Origin, Arc<Event>)> {
        self.queued.pop_front().inspect(|_| self.in_flight += 1)
    }

    /// One is no longer in flight, whatever became of it.
    pub fn complete(&mut self) {
        self.in_flight -= 1;
    }

    pub fn note_outcome(&mut self) {
        self.unsaved += 1;
    }

    pub fn note_saved(&mut self) {
        self.unsaved = 0;
    }

    pub fn forget_queued(&mut self) {
        self.queued = VecDeque::new();
    }
}
