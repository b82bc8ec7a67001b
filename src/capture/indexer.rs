//! Gives each event its place among those that its transaction gives its endpoint.
//!
//! Invariant: an endpoint's latest event is kept here until the next one or the commit shows whether it is the last.
//! So events still leave in the order of their numbers, and all of them before the commit's boundary.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::model::{EndpointId, Event, Index, Routed};

#[derive(Default)]
pub struct Indexer {
    /// Each endpoint's latest event, and the index that it shows.
    latest: IndexMap<EndpointId, (Routed, Index), foldhash::fast::RandomState>,
    /// The position of the event that was admitted last.
    position: u64,
    /// Of the last transaction that gave events. An application's next one is often as long.
    usual_length: u64,
}

impl Indexer {
    /// What to render the next change with. It is right for most endpoints, and the others get a copy.
    pub fn likely_index(&self) -> Index {
        Index { position: self.position + 1, is_last: self.position + 1 == self.usual_length }
    }

    /// Takes the events of one change. Those that go to the error log take no place.
    pub fn admit(&mut self, events: impl Iterator<Item = Routed>, out: &mut Vec<Routed>) {
        let (rendered, mut copies, mut earlier_copies) = (self.likely_index(), Copies::default(), Copies::default());
        for mut routed in events {
            if routed.defect.is_some() {
                copies.set_index(&mut routed.event, None);
                out.push(routed);
                continue;
            }
            let endpoint_id = routed.lane.endpoint_id;
            self.position = self.latest.get(&endpoint_id).map_or(1, |(_, index)| index.position + 1);
            let index = Index { position: self.position, ..rendered };
            if index != rendered {
                copies.set_index(&mut routed.event, Some(index));
            }
            if let Some(earlier) = self.latest.insert(endpoint_id, (routed, index)) {
                out.push(earlier_copies.finalize(earlier, false));
            }
        }
    }

    pub fn end(&mut self, out: &mut Vec<Routed>) {
        let mut copies = Copies::default();
        out.extend(self.latest.drain(..).map(|(_, latest)| copies.finalize(latest, true)));
        if self.position > 0 {
            self.usual_length = std::mem::take(&mut self.position);
        }
    }
}

/// Lets neighbours that shared an event share its copy too.
#[derive(Default)]
struct Copies(Option<(Arc<Event>, Option<Index>, Arc<Event>)>);

impl Copies {
    fn finalize(&mut self, (mut routed, shown): (Routed, Index), is_last: bool) -> Routed {
        if shown.is_last != is_last {
            self.set_index(&mut routed.event, Some(Index { is_last, ..shown }));
        }
        routed
    }

    fn set_index(&mut self, event: &mut Arc<Event>, index: Option<Index>) {
        self.0.take_if(|(original, given, _)| !Arc::ptr_eq(original, event) || *given != index);
        let (.., copy) = self.0.get_or_insert_with(|| (event.clone(), index, Arc::new(event.with_index(index))));
        *event = copy.clone();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::model::tests::event;
    use crate::model::{LaneId, Part};

    proptest! {
        #![proptest_config(crate::seeded(256))]

        /// A change is the endpoints that it goes to.
        #[test]
        fn each_endpoint_gets_its_own_places_whatever_was_guessed(
            transactions in prop::collection::vec(
                prop::collection::vec(prop::collection::btree_set(0..3i64, 0..4), 0..4), 1..6),
        ) {
            let (mut indexer, unplaced) = (Indexer::default(), event(json!({"transaction": {"id": 1}})));
            for changes in transactions {
                let mut out = Vec::new();
                for endpoints in &changes {
                    let event = Arc::new(unplaced.with_index(Some(indexer.likely_index())));
                    let lanes = endpoints.iter().map(|&id| LaneId { endpoint_id: EndpointId(id), ..LaneId::default() });
                    indexer.admit(lanes.map(|lane| Routed { lane, event: event.clone(), defect: None }), &mut out);
                }
                indexer.end(&mut out);
                for id in 0..3 {
                    let length = changes.iter().filter(|endpoints| endpoints.contains(&id)).count();
                    let expected = (1..=length).map(|index| match index == length {
                        true => format!(r#"{{"id":1,"index":{index},"last":true}}"#),
                        false => format!(r#"{{"id":1,"index":{index}}}"#),
                    });
                    let got = out.iter().filter(|routed| routed.lane.endpoint_id.0 == id);
                    let got: Vec<_> = got.map(|routed| routed.event.json(Part::Transaction).unwrap()).collect();
                    prop_assert_eq!(got, expected.collect::<Vec<_>>());
                }
            }
        }
    }
}
