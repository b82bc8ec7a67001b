//! What is wrong with an endpoint or a listener, and whether that has been saved.

use super::Fault;
use crate::model::{EndpointId, HealthRecord};

#[derive(Debug, Default)]
pub struct Health {
    fault: Option<String>,
    blocked: Option<String>,
    /// What holds up only some of its lanes.
    pub backpressure: Option<String>,
    /// Until then, the last leader's record stands.
    heard_from: bool,
    saved: Option<HealthRecord>,
}

impl Health {
    /// A fault outlasts this, until the connection has shown that it works.
    pub fn connected(&mut self) {
        self.heard_from = true;
    }

    pub fn blocked(&mut self, reason: Option<String>) {
        self.blocked = reason.map(|reason| format!("blocked by the broker: {reason}"));
    }

    /// No `fault` means that the connection was ended on purpose.
    pub fn disconnected(&mut self, fault: Option<Fault>) {
        (self.heard_from, self.blocked) = (true, None);
        if let Some(Fault(cause)) = fault {
            self.fault = Some(cause);
        }
    }

    /// Returns whether there was one.
    pub fn clear_fault(&mut self) -> bool {
        self.fault.take().is_some()
    }

    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    pub fn trouble(&self) -> Option<&String> {
        self.blocked.as_ref().or(self.fault.as_ref())
    }

    /// For when the last record may not have been saved after all.
    pub fn forget_saved(&mut self) {
        self.saved = None;
    }

    pub fn shown_trouble(&self) -> Option<&String> {
        self.trouble().or(self.backpressure.as_ref())
    }

    /// The record to save, if it has changed.
    pub fn take_record(&mut self, endpoint_id: EndpointId, events_per_second: Option<f64>) -> Option<HealthRecord> {
        let record = HealthRecord { endpoint_id, fault: self.shown_trouble().cloned(), events_per_second };
        (self.heard_from && self.saved.as_ref() != Some(&record)).then(|| self.saved.insert(record).clone())
    }
}
