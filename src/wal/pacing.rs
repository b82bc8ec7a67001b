//! When to read the socket, so that a walsender which is catching up runs at its best.
//!
//! It writes each message separately. While its reader keeps up, each write is a packet, which costs more than decoding
//! the row. While the reader looks away TCP's window closes, the sooner the smaller it is, and a write only joins the
//! queue. So a reader that is behind pauses whenever it has emptied that queue, which the time in the messages shows.
//!
//! Invariant: pacing never keeps a walsender waiting for long. If its queue proves too short, the pause shrinks; and
//! clocks that drift or step can only make the reader pause less.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::{MILLISECOND, Micros};

const LONGEST_PAUSE: Micros = 24 * MILLISECOND;
const SHORTEST_PAUSE: Micros = 3 * MILLISECOND;
/// The pause grows again by this part of the time that passes.
const RECOVERY: Micros = 50;
/// A message that is read this soon after it was sent had none queued behind it.
const FRESH: Micros = 2 * MILLISECOND;
/// A transaction that is sent this long after its commit means that more are queued behind it.
const BEHIND: Micros = 20 * MILLISECOND;
/// Larger messages gain nothing from being joined.
const SMALL_MESSAGE: usize = 8 << 10;
const RECENT_MESSAGES: usize = 256;

pub struct Pacing {
    started: Instant,
    read_at: Instant,
    /// The least that our clock, counted from `started`, has been seen ahead of a message's time.
    offset: Micros,
    /// Of the last message, by the server's clock.
    sent_at: Micros,
    is_behind: bool,
    /// About the size of the last `RECENT_MESSAGES` together.
    recent_bytes: usize,
    /// When the walsender last had to wait, and the pause just after that.
    stall: (Micros, Micros),
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        let stall = (0, LONGEST_PAUSE);
        Self { started: now, read_at: now, offset: Micros::MAX, sent_at: 0, is_behind: false, recent_bytes: 0, stall }
    }

    pub fn note_read(&mut self, now: Instant) {
        self.read_at = now;
    }

    /// `committed_at` is given for a transaction's first message, before which the walsender is silent to decode it.
    pub fn note_message(&mut self, bytes: usize, sent_at: Micros, committed_at: Option<Micros>) {
        self.recent_bytes = self.recent_bytes - self.recent_bytes / RECENT_MESSAGES + bytes;
        let (pause, silence) = (self.pause(), sent_at.saturating_sub(self.sent_at));
        match committed_at {
            Some(committed_at) => self.is_behind = sent_at.saturating_sub(committed_at) > BEHIND,
            None if silence > pause / 4 => self.stall = (sent_at, (pause / 2).max(SHORTEST_PAUSE)),
            None => {}
        }
        self.sent_at = sent_at;
    }

    fn pause(&self) -> Micros {
        let (since, then) = self.stall;
        (then + self.sent_at.saturating_sub(since).max(0) / RECOVERY).min(LONGEST_PAUSE)
    }

    /// When to read next, unless at once. All that was read must have been noted.
    pub fn pause_until(&mut self) -> Option<Instant> {
        let ahead = ((self.read_at - self.started).as_micros() as Micros).saturating_sub(self.sent_at);
        self.offset = self.offset.min(ahead);
        let is_drained = ahead.saturating_sub(self.offset) < FRESH;
        let gains = self.is_behind && self.recent_bytes < RECENT_MESSAGES * SMALL_MESSAGE;
        (is_drained && gains).then(|| self.read_at + Duration::from_micros(self.pause().unsigned_abs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER_CLOCK: Micros = 1_800_000_000_000_000;

    /// The pause, in ms, after each of these messages: the ms at which it was sent, and at which it was read.
    fn pauses(lag: Micros, bytes: usize, messages: &[(Micros, u64)]) -> Vec<Option<u128>> {
        let started = Instant::now();
        let mut pacing = Pacing::new(started);
        (0..100).for_each(|_| pacing.note_message(bytes, SERVER_CLOCK, Some(SERVER_CLOCK - lag)));
        let pause = |&(sent, read): &(Micros, u64)| {
            let now = started + Duration::from_millis(read);
            pacing.note_read(now);
            pacing.note_message(bytes, SERVER_CLOCK + sent * MILLISECOND, None);
            pacing.pause_until().map(|end| (end - now).as_millis())
        };
        messages.iter().map(pause).collect()
    }

    #[test]
    fn a_reader_pauses_only_while_it_is_behind_with_small_messages_and_none_is_queued() {
        let messages = [(0, 10), (4, 14), (8, 38)];
        assert_eq!(pauses(2 * BEHIND, 300, &messages), [Some(24), Some(24), None]);
        assert_eq!(pauses(MILLISECOND, 300, &messages), [None; 3]);
        assert_eq!(pauses(2 * BEHIND, 100_000, &messages), [None; 3]);
    }

    #[test]
    fn the_pause_halves_whenever_the_walsender_has_waited() {
        let messages = [(0, 0), (20, 20), (30, 30), (35, 35), (40, 40)];
        assert_eq!(pauses(2 * BEHIND, 300, &messages), [24, 12, 6, 3, 3].map(Some));
    }

    #[test]
    fn a_step_of_the_servers_clock_never_lengthens_a_pause() {
        let hour = 3_600_000;
        assert_eq!(pauses(2 * BEHIND, 300, &[(0, 0), (hour, 1), (-hour, 2)]), [Some(24), Some(12), None]);
    }
}
