//! Keeps the screen current, and says when stored events may be redacted.
//!
//! Invariant: a redaction begins only once nothing can be stored behind it unscreened. Saves are screened as they are
//! taken, so that leaves the events that were already on their way to history.

use std::collections::{BTreeMap, BTreeSet};

use crate::delivery::Scheduler;
use crate::model::{EndpointId, ErasureId, ErasurePlace, MILLISECOND, Micros, RequestId, SECOND};
use crate::store::{Config, KeyLookup, Rights, Save};
use crate::view::{Erased, Erasure, Screen, mask};

#[derive(Default)]
pub struct Screening {
    pub screen: Screen,
    rights_due: Micros,
    redaction: Option<RequestId>,
    /// How many events each history endpoint had been sent when that was first seen.
    sent_before: Vec<(EndpointId, usize)>,
    /// Also those that the store is done with, while a lane may have events in hand that it loaded before.
    erasures: BTreeMap<ErasureId, Erasure>,
    /// For the next save.
    reached: Vec<ErasurePlace>,
    hashed_keys: Vec<KeyLookup>,
}

impl Screening {
    /// PostgreSQL announces no change of rights, so they are polled.
    pub fn wants_rights(&self, now: Micros) -> bool {
        now >= self.rights_due
    }

    pub fn configure(&mut self, config: &Config, scheduler: &Scheduler, now: Micros) {
        self.screen.set_concealed(config.concealed.clone());
        self.configure_erasures(&config.erasures, scheduler);
        let hashed = |KeyLookup { id, key }: &KeyLookup| {
            Some(KeyLookup { id: *id, key: key.iter().map(|text| mask::hash(text)).collect::<Option<_>>()? })
        };
        self.hashed_keys = config.key_lookups.iter().filter_map(hashed).collect();
        if let Some(Rights { revoked, took }) = &config.rights {
            self.screen.set_revoked(revoked);
            // A quick check is made every time, and a slow one for a small share of it.
            self.rights_due = now + (25 * took - 250 * MILLISECOND).min(5 * SECOND);
        }
        if std::mem::replace(&mut self.redaction, config.redaction) != config.redaction {
            let histories = (config.endpoints.iter())
                .filter(|record| record.destination.as_ref().is_ok_and(|it| it.scheme() == "history"));
            self.sent_before = histories.map(|record| (record.id, scheduler.sent_and_completed(record.id).0)).collect();
        }
    }

    fn configure_erasures(&mut self, listed: &[Erasure], scheduler: &Scheduler) {
        let known = self.erasures.len();
        listed.iter().for_each(|erasure| _ = self.erasures.entry(erasure.id).or_insert_with(|| erasure.clone()));
        let with_new = self.erasures.len();
        let listed: BTreeSet<_> = listed.iter().map(|erasure| erasure.id).collect();
        self.erasures.retain(|id, Erasure { entity_id, through, .. }| {
            listed.contains(id) || through.is_some_and(|through| scheduler.may_hold(*entity_id, through))
        });
        if known != with_new || with_new != self.erasures.len() {
            self.screen.set_erased(Erased::of(self.erasures.values()));
        }
    }

    /// Must come before any event that follows these in the stream.
    pub fn note_reached(&mut self, places: &[ErasurePlace]) {
        if places.is_empty() {
            return;
        }
        for place in places {
            self.erasures.entry(place.id).and_modify(|erasure| erasure.through = Some(place.through));
        }
        self.reached.extend(places);
        self.screen.set_erased(Erased::of(self.erasures.values()));
    }

    /// An event that cannot be read is stored as it is, and withheld when its turn comes.
    pub fn complete(&mut self, save: &mut Save) {
        (save.erasures, save.hashed_keys) = (std::mem::take(&mut self.reached), std::mem::take(&mut self.hashed_keys));
        let waiting = (save.batches.iter_mut()).flat_map(|it| it.events.iter_mut().zip(std::iter::repeat(it.lane)));
        let merged = (save.merges.iter_mut()).flat_map(|it| it.events.iter_mut().zip(std::iter::repeat(it.lane)));
        for (event, lane) in waiting.chain(merged).chain(save.failures.iter_mut().map(|it| (&mut it.event, it.lane))) {
            let _ = self.screen.conceal(lane.entity_id, event);
        }
    }

    pub fn redaction(&self, scheduler: &Scheduler) -> Option<RequestId> {
        self.redaction.filter(|_| self.sent_before.iter().all(|&(id, sent)| scheduler.sent_and_completed(id).1 >= sent))
    }
}
