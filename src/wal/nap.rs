//! When to leave the socket alone.
//!
//! The walsender writes each message separately. While its reader looks away, TCP joins them into large segments,
//! which doubles its speed. So a reader that is behind naps between reads, unless the socket would fill meanwhile.

use std::time::Duration;

use tokio::time::Instant;

use super::wire::READ_SIZE;
use crate::model::{MILLISECOND, Micros};

const TCP_NAP: Duration = Duration::from_millis(20);
/// A Unix socket only queues the messages, and is full after a millisecond.
const UNIX_NAP: Duration = Duration::from_millis(1);
const UNIX_FULL: usize = 64 << 10;
/// A transaction that is sent this long after its commit means that more are queued behind it.
const BEHIND: Micros = 20 * MILLISECOND;
/// Larger messages gain nothing from being joined.
const SMALL_MESSAGE: usize = 8 << 10;
const RECENT_MESSAGES: usize = 256;

#[derive(Default)]
pub struct Nap {
    is_tcp: bool,
    is_behind: bool,
    /// About the size of the last `RECENT_MESSAGES` together.
    recent_bytes: usize,
    largest_read: usize,
    /// `None` after a read that found the socket full.
    end: Option<Instant>,
}

impl Nap {
    pub fn new(is_tcp: bool) -> Self {
        Self { is_tcp, ..Self::default() }
    }

    pub fn note_read(&mut self, bytes: usize, now: Instant) {
        self.largest_read = self.largest_read.max(bytes);
        let capacity = if self.largest_read < READ_SIZE / 2 { self.largest_read } else { READ_SIZE };
        let (length, full) = if self.is_tcp { (TCP_NAP, capacity / 8 * 7) } else { (UNIX_NAP, UNIX_FULL) };
        self.end = (bytes < full).then(|| now + length);
    }

    pub fn note_message(&mut self, bytes: usize) {
        self.recent_bytes = self.recent_bytes - self.recent_bytes / RECENT_MESSAGES + bytes;
    }

    pub fn note_transaction(&mut self, sent_after_commit: Micros) {
        self.is_behind = sent_after_commit > BEHIND;
    }

    /// When to read next, unless at once.
    pub fn end(&self) -> Option<Instant> {
        self.end.filter(|_| self.is_behind && self.recent_bytes < RECENT_MESSAGES * SMALL_MESSAGE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn naps(lag: Micros, message_bytes: usize, reads: &[usize]) -> bool {
        let mut nap = Nap::new(true);
        nap.note_transaction(lag);
        (0..100).for_each(|_| nap.note_message(message_bytes));
        reads.iter().for_each(|&bytes| nap.note_read(bytes, Instant::now()));
        nap.end().is_some()
    }

    #[test]
    fn only_while_behind_with_small_messages_and_room_in_the_socket() {
        assert!(naps(2 * BEHIND, 300, &[200_000, 1000]));
        assert!(naps(2 * BEHIND, 300, &[1_500_000, 1_500_000]));
        assert!(!naps(MILLISECOND, 300, &[200_000, 1000]));
        assert!(!naps(2 * BEHIND, 100_000, &[200_000, 1000]));
        assert!(!naps(2 * BEHIND, 300, &[200_000, 200_000]));
        assert!(!naps(2 * BEHIND, 300, &[READ_SIZE]));
    }
}
