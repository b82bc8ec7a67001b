//! How many rows to read at once, by how long their lane takes to deliver them.

use std::time::Duration;

const FEWEST_ROWS: usize = 8;
pub const USUAL_ROWS: usize = 2048;
/// Opening a chunk costs as much as reading 2,000 rows, which matters only to a lane that is this quick.
const QUICK: Duration = Duration::from_millis(100);
const MOST_ROWS: usize = 8192;
/// How much a chunk's size may add to its time in the lane, and so to that of the live changes behind it.
const ADDED_WAIT: Duration = Duration::from_millis(500);

pub struct ChunkSize {
    rows: usize,
    /// The most for a lane that is not quick. More would fill the scheduler's memory, and stop the reading for all.
    usual_rows: usize,
    most_rows: usize,
    /// After a read that took too long, this many go one row at a time, to find the row that does.
    single_reads: usize,
    /// What a chunk takes whatever its size. Smaller ones would gain nothing on a distant or busy endpoint.
    least_wait: Duration,
}

impl Default for ChunkSize {
    fn default() -> Self {
        Self::among(1)
    }
}

impl ChunkSize {
    /// For one of several readers that send to the same endpoint.
    pub fn among(readers: usize) -> Self {
        let usual_rows = (USUAL_ROWS / readers.max(1)).max(FEWEST_ROWS);
        let most_rows = if readers > 1 { MOST_ROWS / 2 } else { MOST_ROWS };
        Self { rows: FEWEST_ROWS, usual_rows, most_rows, single_reads: 0, least_wait: Duration::ZERO }
    }

    pub fn rows(&self) -> usize {
        self.at_most(self.rows)
    }

    pub fn at_most(&self, rows: usize) -> usize {
        if self.single_reads > 0 { 1 } else { rows }
    }

    pub fn note_read(&mut self) {
        self.single_reads = self.single_reads.saturating_sub(1);
    }

    pub fn note_timeout(&mut self, rows: usize) {
        self.single_reads = self.single_reads.max(rows);
    }

    pub fn note_only_fitted(&mut self, rows: usize) {
        self.rows = rows.max(1);
    }

    pub fn adapt(&mut self, waited: Duration) {
        self.least_wait = if self.rows == FEWEST_ROWS { waited } else { self.least_wait.min(waited) };
        let rows = if waited < 2 * self.least_wait + ADDED_WAIT { self.rows * 2 } else { self.rows / 2 };
        self.rows = rows.clamp(FEWEST_ROWS, if waited < QUICK { self.most_rows } else { self.usual_rows });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled_size(wait: impl Fn(usize) -> Duration) -> usize {
        let mut size = ChunkSize::default();
        (0..50).for_each(|_| size.adapt(wait(size.rows)));
        size.rows
    }

    #[test]
    fn chunks_are_small_for_a_slow_endpoint_larger_for_a_distant_one_and_largest_for_a_quick_one() {
        assert!(settled_size(|rows| Duration::from_millis(30) * rows as u32) <= 64);
        assert_eq!(settled_size(|_| Duration::from_secs(2)), USUAL_ROWS);
        assert_eq!(settled_size(|rows| Duration::from_micros(10) * rows as u32), MOST_ROWS);
    }
}
