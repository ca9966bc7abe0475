//! A language model's pages of keys and values, and the prefixes that they are remembered under.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use rollflow_kernels::Pages;

use crate::sync::lock;

/// Stands for a page's tokens, all those before them, and the adapters that they went through.
pub type PrefixHash = [u8; 32];

/// A share in a page, which is free again when the last share is dropped.
#[derive(Clone)]
pub struct Page(Arc<Lease>);

struct Lease {
    id: u32,
    free: Arc<Mutex<Vec<u32>>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.free).push(self.id);
    }
}

impl Page {
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// A page that is shared must be copied before it is written to.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

struct Remembered {
    page: Page,
    /// A page is of no use without the one before it, so that must be the later to go.
    _before: Option<Page>,
    was_used: bool,
}

pub struct PagePool {
    pub pages: Pages,
    free: Arc<Mutex<Vec<u32>>>,
    remembered: HashMap<PrefixHash, Remembered>,
    /// The hand of a clock: one that has been used since it last came round is passed over once.
    turns: VecDeque<PrefixHash>,
}

impl PagePool {
    pub fn new(pages: Pages, count: usize) -> Self {
        let free = Arc::new(Mutex::new((0..count as u32).rev().collect()));
        Self { pages, free, remembered: HashMap::new(), turns: VecDeque::new() }
    }

    /// A free page, or else one that is only being remembered.
    pub fn allocate(&mut self) -> Option<Page> {
        for _ in 0..=2 * self.turns.len() {
            if let Some(id) = lock(&self.free).pop() {
                return Some(Page(Arc::new(Lease { id, free: self.free.clone() })));
            }
            let prefix = self.turns.pop_front()?;
            let own = self.remembered.get_mut(&prefix)?;
            if std::mem::take(&mut own.was_used) || own.page.is_shared() {
                self.turns.push_back(prefix);
            } else {
                self.remembered.remove(&prefix);
            }
        }
        None
    }

    pub fn lookup_prefix(&mut self, prefix: &PrefixHash) -> Option<Page> {
        let own = self.remembered.get_mut(prefix)?;
        own.was_used = true;
        Some(own.page.clone())
    }

    /// Remembers the last of a sequence's `pages`.
    pub fn cache_prefix(&mut self, prefix: PrefixHash, pages: &[Page]) {
        if let [earlier @ .., page] = pages
            && !self.remembered.contains_key(&prefix)
        {
            self.remembered.insert(
                prefix,
                Remembered {
                    page: page.clone(),
                    _before: earlier.last().cloned(),
                    was_used: false,
                },
            );
            self.turns.push_back(prefix);
        }
    }

    pub fn reset_prefix_cache(&mut self) {
        self.remembered.clear();
        self.turns.clear();
    }
}
