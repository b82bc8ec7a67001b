//! Whether an endpoint can be sent to, and how much at once.

use crate::endpoint::{Fault, Health};
use crate::model::{Destination, EndpointId, HealthRecord, Micros, Order, SECOND};
use crate::store::EndpointRecord;

/// Shared among the endpoints that are busy, down to the least. Together they get half, since each has buffers too.
const MOST_BYTES_IN_FLIGHT: usize = 4 << 20;
const LEAST_IN_FLIGHT: usize = 256 << 10;
/// Of the memory for stored events.
const LEAST_SHARE: usize = 512 << 10;

#[derive(Debug, Default)]
pub struct Link {
    pub name: String,
    /// `None` while the endpoint is removed or not known yet.
    destination: Option<Result<Destination, String>>,
    pub is_strict: bool,
    pub coalesces: bool,
    pub bundles_transactions: bool,
    /// How many other endpoints have been busy since the last save.
    pub other_busy_endpoints: usize,
    /// Zero while the endpoint is paused, removed or not known yet.
    max_in_flight: usize,
    /// After a fault: starts at one and doubles, so that an endpoint that keeps failing is sent few repeats.
    probe: Option<usize>,
    /// Faults in a row that may each have been one event's, and whether the last fault was such.
    doubts: u32,
    is_in_doubt: bool,
    /// How many events the connection takes at once, while there is one.
    capacity: Option<usize>,
    pub health: Health,
    bytes_in_flight: usize,
    busy_since: Micros,
    busy_for: Micros,
    settled_while_busy: usize,
    events_per_second: Option<f64>,
}

impl Link {
    pub fn configure(&mut self, record: Option<&EndpointRecord>) {
        self.max_in_flight = record.filter(|record| !record.paused).map_or(0, |record| record.max_in_flight);
        let destination = record.map(|record| &record.destination);
        if self.destination.as_ref() != destination {
            let is_the_same_place = match (&self.destination, destination) {
                (Some(Ok(old)), Some(Ok(new))) => old.has_same_target(new),
                _ => false,
            };
            if !is_the_same_place {
                self.health.clear_fault();
            }
            self.destination = destination.cloned();
            let readable = destination.and_then(|destination| destination.as_ref().ok());
            self.is_strict = readable.is_some_and(|it| it.order == Order::Strict);
            self.coalesces = readable.is_some_and(|it| it.coalesces);
            self.bundles_transactions = readable.is_some_and(Destination::bundles_transactions);
        }
        if let Some(record) = record {
            self.name.clone_from(&record.name);
        }
    }

    pub fn connected(&mut self, capacity: usize) {
        self.capacity = Some(capacity);
        self.health.connected();
    }

    pub fn disconnected(&mut self, fault: Option<Fault>) {
        self.capacity = None;
        // Only other events can clear the endpoint, so now and then the one in doubt is sent together with them.
        let sends_with_others =
            std::mem::take(&mut self.is_in_doubt) && (self.doubts <= 2 || self.doubts.is_multiple_of(4));
        if fault.is_some() {
            self.probe = (!sends_with_others).then_some(1);
        }
        self.health.disconnected(fault);
    }

    pub fn doubted(&mut self) {
        (self.doubts, self.is_in_doubt) = (self.doubts.wrapping_add(1), true);
    }

    pub fn is_open(&self) -> bool {
        self.capacity.is_some() && self.max_in_flight > 0 && !self.health.is_blocked()
    }

    /// Whether events should go to the backlog at once. A first connection is worth waiting for.
    pub fn is_unavailable(&self) -> bool {
        self.max_in_flight == 0 || self.trouble().is_some()
    }

    pub fn trouble(&self) -> Option<&String> {
        self.destination.as_ref().and(self.health.trouble())
    }

    pub fn shown_trouble(&self) -> Option<&String> {
        self.destination.as_ref().and(self.health.shown_trouble())
    }

    /// Connected again after a fault, but nothing has been confirmed yet.
    pub fn is_half_open(&self) -> bool {
        self.capacity.is_some() && self.health.has_fault()
    }

    pub fn room(&self, in_flight: usize) -> usize {
        let most = self.probe.into_iter().chain(self.capacity).fold(self.max_in_flight, usize::min);
        if self.is_open() { most.saturating_sub(in_flight) } else { 0 }
    }

    pub fn has_room_for_bytes(&self) -> bool {
        self.bytes_in_flight < (MOST_BYTES_IN_FLIGHT / (1 + 2 * self.other_busy_endpoints)).max(LEAST_IN_FLIGHT)
    }

    pub fn share_of(&self, bytes: usize) -> usize {
        (bytes / (1 + self.other_busy_endpoints)).max(LEAST_SHARE)
    }

    pub fn sent(&mut self, bytes: usize, now: Micros) {
        if self.bytes_in_flight == 0 {
            self.busy_since = now;
        }
        self.bytes_in_flight += bytes;
    }

    pub fn completed(&mut self, bytes: usize) {
        self.bytes_in_flight -= bytes;
    }

    pub fn settled(&mut self, events: usize, now: Micros) {
        if events > 0 {
            self.doubts = 0;
            self.probe = self.probe.map(|probe| probe + events).filter(|&probe| probe < self.max_in_flight);
        }
        self.busy_for += now - std::mem::replace(&mut self.busy_since, now);
        self.settled_while_busy += events;
        if self.busy_for >= SECOND {
            self.events_per_second = Some(self.settled_while_busy as f64 * SECOND as f64 / self.busy_for as f64);
            (self.busy_for, self.settled_while_busy) = (0, 0);
        }
    }

    /// The state to show, if it has changed. The rate matters only while there is something to drain.
    pub fn take_record(&mut self, endpoint_id: EndpointId, draining: bool) -> Option<HealthRecord> {
        if self.destination.is_none() {
            self.health.clear_fault();
            self.health.backpressure = None;
        }
        self.health.take_record(endpoint_id, self.events_per_second.filter(|_| draining))
    }
}
