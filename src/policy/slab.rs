//! A vector whose slots are reused: it allocates only when it holds more than it ever has.

use std::mem;
use std::ops::{Index, IndexMut};

#[derive(Debug)]
pub(super) struct Slab<T> {
    slots: Vec<Slot<T>>,
    /// The first of a list of vacant slots, which ends with the index one past the last slot.
    vacant: usize,
}

#[derive(Debug)]
enum Slot<T> {
    Occupied(T),
    Vacant { next: usize },
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: 0 }
    }
}

impl<T> Slab<T> {
    /// The index that the next item will get.
    pub(super) fn next_index(&self) -> usize {
        self.vacant
    }

    pub(super) fn insert(&mut self, item: T) -> usize {
        let index = self.vacant;
        if index == self.slots.len() {
            self.slots.push(Slot::Vacant { next: index + 1 });
        }
        match mem::replace(&mut self.slots[index], Slot::Occupied(item)) {
            Slot::Vacant { next } => self.vacant = next,
            Slot::Occupied(_) => unreachable!("the list holds vacant slots"),
        }
        index
    }

    pub(super) fn remove(&mut self, index: usize) -> T {
        let next = mem::replace(&mut self.vacant, index);
        match mem::replace(&mut self.slots[index], Slot::Vacant { next }) {
            Slot::Occupied(item) => item,
            Slot::Vacant { .. } => vacant(),
        }
    }
}

impl<T> Index<usize> for Slab<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        let Slot::Occupied(item) = &self.slots[index] else { vacant() };
        item
    }
}

impl<T> IndexMut<usize> for Slab<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        let Slot::Occupied(item) = &mut self.slots[index] else { vacant() };
        item
    }
}

#[cold]
fn vacant() -> ! {
    panic!("an index outlived its item")
}
