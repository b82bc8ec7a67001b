//! How fast one reading's stored keys are worked off.
//!
//! Fresh changes wait for a chunk's read, and then behind its events. So a chunk is quick to read, and only two are
//! on their way at a time. A lane that does not keep up with the others is no longer waited for until it has caught up.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use super::chunk_size::{ChunkSize, USUAL_ROWS};
use crate::model::{ControlNumber, LaneId};

const CHUNKS_AHEAD: usize = 2;
const QUICK_READ: Duration = Duration::from_millis(150);
const SLOWER_LANES_WAIT: Duration = Duration::from_secs(1);

pub struct Pace {
    size: ChunkSize,
    quick_keys: usize,
    /// Chunks that have committed and that the stream has yet to bring. Negative while it is quicker than the answer.
    unseen: isize,
    in_lanes: VecDeque<(Instant, Vec<(LaneId, ControlNumber)>)>,
    behind: HashMap<LaneId, ControlNumber>,
}

impl Default for Pace {
    fn default() -> Self {
        let (size, unseen, in_lanes, behind) = Default::default();
        Self { size, quick_keys: 16, unseen, in_lanes, behind }
    }
}

/// The most keys for a chunk that may give events, and for one whose documents are only noted.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub sent: usize,
    pub noted: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Noted,
    Unchanged,
    Sent,
}

impl Pace {
    /// `None` while enough is on its way. No read may be under way.
    pub fn next_sizes(&mut self) -> Option<Sizes> {
        // A restart brings chunks that this term has not read.
        self.unseen = self.unseen.max(0);
        let noted = self.size.at_most(self.quick_keys);
        let sizes = Sizes { sent: noted.min(self.size.rows()), noted };
        (self.unseen.unsigned_abs() + self.in_lanes.len() < CHUNKS_AHEAD).then_some(sizes)
    }

    pub fn read(&mut self, sizes: Sizes, took: Duration, outcome: Outcome) {
        self.size.note_read();
        let keys = if outcome == Outcome::Noted { sizes.noted } else { sizes.sent };
        self.quick_keys = if took > QUICK_READ { keys / 2 } else { self.quick_keys * 2 }.clamp(1, USUAL_ROWS);
        match outcome {
            Outcome::Noted => {}
            Outcome::Unchanged => self.size.adapt(Duration::ZERO),
            Outcome::Sent => self.unseen += 1,
        }
    }

    /// The oldest and the newest keys are read in turn.
    pub fn timed_out(&mut self, sizes: Sizes) {
        self.size.note_timeout(2 * sizes.noted);
    }

    pub fn seen(&mut self, lanes: Vec<(LaneId, ControlNumber)>, now: Instant) {
        self.unseen -= 1;
        self.in_lanes.push_back((now, lanes));
    }

    pub fn note_delivery(&mut self, now: Instant, is_past: impl Fn(LaneId, ControlNumber) -> bool) {
        self.behind.retain(|&lane, &mut number| !is_past(lane, number));
        while let Some((since, lanes)) = self.in_lanes.front() {
            let (waited, left) = (now - *since, lanes.iter().filter(|&&(lane, number)| !is_past(lane, number)));
            let left: Vec<_> = left.copied().collect();
            let is_awaited = |(lane, _): &(LaneId, _)| waited < SLOWER_LANES_WAIT && !self.behind.contains_key(lane);
            if !lanes.is_empty() && left.len() == lanes.len() || left.iter().any(is_awaited) {
                return;
            }
            self.behind.extend(left);
            self.size.adapt(waited);
            self.in_lanes.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::EndpointId;

    /// How many chunks are read in ten seconds, at ten a second, if only these endpoints deliver.
    fn chunks(delivering: &[i64]) -> i64 {
        let (mut pace, start, mut chunks) = (Pace::default(), Instant::now(), 0);
        for now in (0..100).map(|tick| start + Duration::from_millis(100) * tick) {
            pace.note_delivery(now, |lane, _| delivering.contains(&lane.endpoint_id.0));
            if let Some(sizes) = pace.next_sizes() {
                chunks += 1;
                pace.read(sizes, Duration::ZERO, Outcome::Sent);
                let lane = |id| (LaneId { endpoint_id: EndpointId(id), ..LaneId::default() }, ControlNumber(chunks));
                pace.seen(vec![lane(1), lane(2)], now);
            }
        }
        chunks
    }

    #[test]
    fn a_stalled_lane_holds_the_others_up_once_and_only_all_of_them_stop_the_reading() {
        assert_eq!([chunks(&[1, 2]), chunks(&[1]), chunks(&[])], [100, 92, 2]);
    }
}
