//! A least-recently-used cache with a budget of bytes.

use std::collections::VecDeque;

const MAX_ENTRIES: usize = 1024;

/// Lookup is a scan, so it suits hundreds of costly values, not millions of cheap ones.
pub struct LruCache<K, V> {
    /// Keys, values and sizes, least recently used first.
    entries: VecDeque<(K, V, usize)>,
    max_bytes: usize,
    pub max_entries: usize,
}

impl<K: PartialEq, V: Clone> LruCache<K, V> {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: VecDeque::new(), max_bytes, max_entries: MAX_ENTRIES }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        let index = self.entries.iter().position(|(known, ..)| known == key)?;
        let entry = self.entries.remove(index)?;
        Some(self.entries.push_back_mut(entry).1.clone())
    }

    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        self.entries.push_back((key, value, bytes));
        while self.entries.len() > self.max_entries
            || self.entries.iter().map(|entry| entry.2).sum::<usize>() > self.max_bytes
        {
            self.entries.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::LruCache;

    #[test]
    fn the_least_recently_used_value_leaves_first() {
        let mut cache = LruCache::new(10);
        cache.insert("a", 1, 4);
        cache.insert("b", 2, 4);
        assert_eq!(cache.get(&"a"), Some(1));
        cache.insert("c", 3, 4);
        assert_eq!([cache.get(&"a"), cache.get(&"b"), cache.get(&"c")], [Some(1), None, Some(3)]);
    }
}
