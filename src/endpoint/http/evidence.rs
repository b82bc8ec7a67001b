//! Whether a request that failed without a reason did so because of its event.
//!
//! Invariant: an event is blamed only while others get through. A first attempt needs a later request to succeed. A
//! retry may go alone, so for it the last that is known of the others is enough.

use std::collections::HashSet;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::endpoint::Message;
use crate::model::ControlNumber;

/// Long enough for the next events to be read from the backlog.
const QUIET: Duration = Duration::from_millis(500);
/// When this many different retries fail and nothing succeeds, it is the endpoint.
const MOST_SUSPECTS: usize = 16;

/// Outlasts the connection.
#[derive(Default)]
pub struct Evidence(watch::Sender<Tally>);

#[derive(Default)]
struct Tally {
    posting: usize,
    latest_accepted: usize,
    /// What has failed since a request last succeeded.
    has_first_attempt_failed: bool,
    suspects: HashSet<ControlNumber>,
}

pub struct Posting<'a>(&'a Evidence);

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|tally| tally.posting -= 1);
    }
}

impl Evidence {
    pub fn posting(&self) -> Posting<'_> {
        self.0.send_modify(|tally| tally.posting += 1);
        Posting(self)
    }

    pub fn note_accepted(&self, message: &Message) {
        self.0.send_modify(|tally| {
            let latest_accepted = tally.latest_accepted.max(message.sequence.sent);
            *tally = Tally { posting: tally.posting, latest_accepted, ..Tally::default() };
        });
    }

    /// Waits until a later request has succeeded, or none is left.
    pub async fn later_one_gets_through(&self, message: &Message) -> bool {
        let mut tally = self.0.subscribe();
        while tally.borrow_and_update().latest_accepted <= message.sequence.sent {
            if timeout(QUIET, tally.changed()).await.is_err() && tally.borrow().posting == 0 {
                return false;
            }
        }
        true
    }

    pub fn has_failed_before(&self, message: &Message) -> bool {
        self.0.borrow().suspects.contains(&message.event.number)
    }

    /// Notes a failure that no later request has shed light on.
    pub fn blames_alone(&self, message: &Message) -> bool {
        let mut blames = false;
        self.0.send_if_modified(|tally| {
            tally.has_first_attempt_failed |= !message.goes_alone;
            if tally.suspects.len() < MOST_SUSPECTS {
                tally.suspects.insert(message.event.number);
            }
            blames = !tally.has_first_attempt_failed && tally.suspects.len() < MOST_SUSPECTS;
            false
        });
        blames
    }
}
