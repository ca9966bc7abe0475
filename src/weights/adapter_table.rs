//! The loaded adapters, by slot.
//!
//! An adapter keeps its slot until it is unloaded. Running requests name adapters by slot, so any that
//! they do not use can come and go between two of their batches.

use std::ops::Index;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::Adapter;

/// Only the engine's thread writes, and only between batches, so nobody ever waits for the lock.
pub struct AdapterTable(RwLock<AdapterSlots>);

pub struct AdapterSlots(Vec<Option<Adapter>>);

impl AdapterTable {
    pub const fn new() -> Self {
        Self(RwLock::new(AdapterSlots(Vec::new())))
    }

    pub fn read(&self) -> RwLockReadGuard<'_, AdapterSlots> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, AdapterSlots> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Adapter> {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner).0.iter_mut().flatten()
    }
}

impl AdapterSlots {
    pub fn iter(&self) -> impl Iterator<Item = &Adapter> {
        self.0.iter().flatten()
    }

    pub fn slot_of(&self, name: &str) -> Option<usize> {
        let is_named = |adapter: &Adapter| adapter.metadata.name == name;
        self.0.iter().position(|slot| slot.as_ref().is_some_and(is_named))
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(slot) = self.slot_of(name) {
            self.0[slot] = None;
        }
    }

    /// Replaces any adapter of the same name. Every rank makes the same edits, and so chooses the same slot.
    pub fn insert(&mut self, adapter: Adapter) {
        self.remove(&adapter.metadata.name);
        match self.0.iter_mut().find(|slot| slot.is_none()) {
            Some(free) => *free = Some(adapter),
            None => self.0.push(Some(adapter)),
        }
    }
}

impl Index<usize> for AdapterSlots {
    type Output = Adapter;

    fn index(&self, slot: usize) -> &Adapter {
        self.0[slot].as_ref().expect("an adapter that a request uses stays loaded")
    }
}
