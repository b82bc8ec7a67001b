//! The trace as it is stored: blocks of changes, a column at a time, so that SQL can search them and lz4 pack them.
//!
//! | column, in format 1 | for each change, big-endian |
//! |---|---|
//! | `keys` | 5 bytes: the hash of its entity and key, or zeros |
//! | `correlations` | the same for its correlation id; empty if none has any |
//! | `details` | 4 bytes: its number less the block's first. After all those, 8 bytes: its number less its commit time. Last, 2 bytes: its place in `forms` |

use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;

use crate::model::{ControlNumber, Form, LaneId, Traced};

const FORMAT: u8 = 1;
/// Few enough to look through at once, when one of them is wanted.
const MOST_CHANGES: usize = 8192;

#[derive(Debug, Serialize)]
pub struct Block {
    first_number: ControlNumber,
    last_number: ControlNumber,
    format: u8,
    forms: Vec<Arc<Form>>,
    /// Its keys, correlations and details.
    #[serde(skip)]
    pub columns: [Vec<u8>; 3],
}

impl Block {
    /// `changes` are in the order of their numbers. Those that share one share a block.
    pub fn split(mut changes: &[Traced]) -> Vec<Self> {
        let mut blocks = Vec::new();
        while let Some(first) = changes.first() {
            let furthest = changes.get(MOST_CHANGES - 1).map_or(i64::MAX, |change| change.number.0);
            let furthest = furthest.min(first.number.0.saturating_add(u32::MAX.into()));
            let (block, rest) = changes.split_at(changes.partition_point(|it| it.number.0 <= furthest).max(1));
            blocks.push(Self::of(first.number, block));
            changes = rest;
        }
        blocks
    }

    fn of(first_number: ControlNumber, changes: &[Traced]) -> Self {
        let keys = changes.iter().flat_map(|change| change.key.unwrap_or_default().0).collect();
        let correlated = if changes.iter().any(|change| change.correlation.is_some()) { changes } else { &[] };
        let correlations = correlated.iter().flat_map(|change| change.correlation.unwrap_or_default().0).collect();
        let mut forms = IndexMap::<_, _, foldhash::fast::RandomState>::default();
        let mut details = Vec::with_capacity(14 * changes.len());
        details.extend(changes.iter().flat_map(|change| ((change.number.0 - first_number.0) as u32).to_be_bytes()));
        details.extend(changes.iter().flat_map(|it| it.number.0.saturating_sub(it.committed_at).to_be_bytes()));
        for Traced { form, .. } in changes {
            let entry = forms.entry(Arc::as_ptr(form));
            details.extend((entry.index() as u16).to_be_bytes());
            entry.or_insert_with(|| form.clone());
        }
        Self {
            first_number,
            last_number: changes.last().map_or(first_number, |last| last.number),
            format: FORMAT,
            forms: forms.into_values().collect(),
            columns: [keys, correlations, details],
        }
    }
}

/// Events that left their lane for neither its endpoint nor the store.
#[derive(Debug, Serialize)]
pub struct Fate {
    #[serde(flatten)]
    lane: LaneId,
    outcome: &'static str,
    /// The first and the last of each run of numbers.
    runs: Vec<(ControlNumber, ControlNumber)>,
}

impl Fate {
    pub fn merged(lane: LaneId, numbers: impl IntoIterator<Item = ControlNumber>) -> Self {
        let mut runs: Vec<(ControlNumber, ControlNumber)> = Vec::new();
        for number in numbers {
            match runs.last_mut() {
                Some((_, last)) if last.0 + 1 == number.0 => *last = number,
                _ => runs.push((number, number)),
            }
        }
        Self { lane, outcome: "merged", runs }
    }

    pub fn discarded((lane, run): (LaneId, (ControlNumber, ControlNumber))) -> Self {
        Self { lane, outcome: "discarded", runs: vec![run] }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(32))]

        #[test]
        fn blocks_give_back_each_number_and_never_share_one(
            steps in prop::collection::vec(prop_oneof![5000 => 0..3i64, 1 => Just(1 << 32)], 1..20_000),
        ) {
            let numbers: Vec<_> = steps.iter().scan(1, |at, step| Some(std::mem::replace(at, *at + step))).collect();
            let form = Arc::new(Form::default());
            let change = |&number| {
                Traced { number: ControlNumber(number), committed_at: 0, key: None, correlation: None, form: form.clone() }
            };
            let blocks = Block::split(&numbers.iter().map(change).collect::<Vec<_>>());
            prop_assert!(blocks.is_sorted_by(|one, next| one.last_number < next.first_number));
            let read = blocks.iter().flat_map(|Block { first_number, columns: [keys, _, details], .. }| {
                let offsets = details.as_chunks().0.iter().take(keys.len() / 5);
                offsets.map(|&offset| first_number.0 + i64::from(u32::from_be_bytes(offset)))
            });
            prop_assert_eq!(read.collect::<Vec<_>>(), numbers);
        }
    }
}
