//! A lane whose queue is full tries again alone: first with one event, and with one more for each that is taken.

use crate::model::{MILLISECOND, Micros, SECOND};

const FIRST_WAIT: Micros = 50 * MILLISECOND;
const LONGEST_WAIT: Micros = 2 * SECOND;

pub struct Backpressure {
    /// Until an event is taken again.
    pub cause: Option<String>,
    /// The lane's events in flight will be sent again, whatever becomes of them.
    pub is_undoing: bool,
    until: Micros,
    wait: Micros,
    allowed: usize,
}

impl Backpressure {
    pub fn new(earlier: Option<Self>, cause: String, now: Micros) -> Self {
        let wait = earlier.filter(|it| it.cause.is_some()).map_or(FIRST_WAIT, |it| (2 * it.wait).min(LONGEST_WAIT));
        Self { cause: Some(cause), is_undoing: true, until: now + wait, wait, allowed: 1 }
    }

    pub fn note_taken(&mut self) {
        (self.cause, self.allowed) = (None, self.allowed + 1);
    }

    /// When to ask again, if nothing may be sent now.
    pub fn full_until(&self, in_flight: usize, now: Micros) -> Option<Micros> {
        if self.is_undoing || in_flight >= self.allowed {
            return Some(Micros::MAX);
        }
        (now < self.until).then_some(self.until)
    }
}
