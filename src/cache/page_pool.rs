//! The pages of a language model's KV cache, and the prefix cache over them.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// A hash of a page's tokens, all tokens before them, and the adapters in use.
pub type PrefixHash = [u8; 32];

/// A counted reference to a page, which is freed when the last reference is dropped.
#[derive(Clone)]
pub struct Page(Arc<PageSlot>);

struct PageSlot {
    id: u32,
    free: Arc<Mutex<Vec<u32>>>,
}

impl Drop for PageSlot {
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

struct CachedPage {
    page: Page,
    /// Keeps the previous page from being evicted first, since this one is useless without it.
    _parent: Option<Page>,
    was_used: bool,
}

pub struct PagePool {
    free: Arc<Mutex<Vec<u32>>>,
    prefix_cache: HashMap<PrefixHash, CachedPage>,
    /// The order of clock (second-chance) eviction: a page with `was_used` is skipped once.
    clock: VecDeque<PrefixHash>,
}

impl PagePool {
    pub fn new(count: usize) -> Self {
        let free = Arc::new(Mutex::new((0..count as u32).rev().collect()));
        Self { free, prefix_cache: HashMap::new(), clock: VecDeque::new() }
    }

    /// Takes a free page, evicting from the prefix cache if there is none.
    pub fn allocate(&mut self) -> Option<Page> {
        for _ in 0..=2 * self.clock.len() {
            if let Some(id) = lock(&self.free).pop() {
                return Some(Page(Arc::new(PageSlot { id, free: self.free.clone() })));
            }
            let prefix = self.clock.pop_front()?;
            let cached = self.prefix_cache.get_mut(&prefix)?;
            if std::mem::take(&mut cached.was_used) || cached.page.is_shared() {
                self.clock.push_back(prefix);
            } else {
                self.prefix_cache.remove(&prefix);
            }
        }
        None
    }

    pub fn lookup_prefix(&mut self, prefix: &PrefixHash) -> Option<Page> {
        let cached = self.prefix_cache.get_mut(prefix)?;
        cached.was_used = true;
        Some(cached.page.clone())
    }

    /// Caches the last of a sequence's `pages`.
    pub fn cache_prefix(&mut self, prefix: PrefixHash, pages: &[Page]) {
        if let [earlier @ .., page] = pages
            && !self.prefix_cache.contains_key(&prefix)
        {
            let _parent = earlier.last().cloned();
            let cached = CachedPage { page: page.clone(), _parent, was_used: false };
            self.prefix_cache.insert(prefix, cached);
            self.clock.push_back(prefix);
        }
    }

    pub fn reset_prefix_cache(&mut self) {
        self.prefix_cache.clear();
        self.clock.clear();
    }
}
