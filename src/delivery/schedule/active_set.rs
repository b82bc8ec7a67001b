//! A collection that knows which of its members have work, so that the idle ones cost nothing.
//!
//! Invariant: a member is active from any mutable access until `retain_active` lets it go. So one that is not
//! active is exactly as it was when it was last found to have nothing to do.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;

pub struct ActiveSet<K, V> {
    slots: Vec<Slot<V>>,
    indexes: HashMap<K, usize>,
    active: Vec<usize>,
}

struct Slot<V> {
    member: V,
    is_active: bool,
}

#[cfg(test)]
thread_local! {
    /// How often a member of any set was looked at.
    pub static VISITS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

fn count_visit() {
    #[cfg(test)]
    VISITS.set(VISITS.get() + 1);
}

impl<K, V> Default for ActiveSet<K, V> {
    fn default() -> Self {
        Self { slots: Vec::new(), indexes: HashMap::default(), active: Vec::new() }
    }
}

impl<K: Eq + Hash, V> ActiveSet<K, V> {
    /// The index of the key's member, which `new` makes if there is none.
    pub fn index_or_insert(&mut self, key: K, new: impl FnOnce() -> V) -> usize {
        *self.indexes.entry(key).or_insert_with(|| {
            let index = self.slots.len();
            self.slots.push(Slot { member: new(), is_active: true });
            self.active.push(index);
            index
        })
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.indexes.get(key).map(|&index| &self[index])
    }

    pub fn is_active(&self, index: usize) -> bool {
        self.slots[index].is_active
    }

    pub fn active(&self) -> impl Iterator<Item = &V> {
        self.active.iter().map(|&index| &self[index])
    }

    pub fn active_indexes(&self) -> &[usize] {
        &self.active
    }

    pub fn for_each_active(&mut self, mut visit: impl FnMut(&mut V)) {
        for &index in &self.active {
            count_visit();
            visit(&mut self.slots[index].member);
        }
    }

    pub fn retain_active(&mut self, mut has_work: impl FnMut(&mut V) -> bool) {
        self.active.retain(|&index| {
            count_visit();
            let slot = &mut self.slots[index];
            slot.is_active = has_work(&mut slot.member);
            slot.is_active
        });
    }

    /// The idle ones too, so it is only for when the configuration has changed.
    pub fn all_indexes(&self) -> std::ops::Range<usize> {
        0..self.slots.len()
    }

    pub fn into_members(self) -> impl Iterator<Item = V> {
        self.slots.into_iter().map(|slot| slot.member)
    }
}

impl<K, V> Index<usize> for ActiveSet<K, V> {
    type Output = V;

    fn index(&self, index: usize) -> &V {
        count_visit();
        &self.slots[index].member
    }
}

impl<K, V> IndexMut<usize> for ActiveSet<K, V> {
    fn index_mut(&mut self, index: usize) -> &mut V {
        count_visit();
        let slot = &mut self.slots[index];
        if !slot.is_active {
            slot.is_active = true;
            self.active.push(index);
        }
        &mut slot.member
    }
}
