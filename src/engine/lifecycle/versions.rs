//! Weight versions. Each commit has one, and a policy is known by the last commit that changed it.

use std::collections::HashMap;

#[derive(Clone)]
struct Commit {
    /// Versions are any text, so this says which of two came later.
    order: u64,
    version: String,
}

pub struct Versions {
    latest: Commit,
    /// The highest number that has been a version.
    highest_number: u64,
    base_model: Commit,
    adapters: HashMap<String, Commit>,
}

impl Default for Versions {
    fn default() -> Self {
        let loaded = Commit { order: 0, version: "0".to_owned() };
        Self {
            latest: loaded.clone(),
            highest_number: 0,
            base_model: loaded,
            adapters: HashMap::new(),
        }
    }
}

impl Versions {
    pub fn latest(&self) -> &str {
        &self.latest.version
    }

    /// Of the base model under these adapters.
    pub fn of_policy<'a>(&self, adapters: impl Iterator<Item = &'a str>) -> &str {
        let commits = adapters.filter_map(|name| self.adapters.get(name));
        let newest = commits
            .filter(|commit| commit.order > self.base_model.order)
            .max_by_key(|commit| commit.order);
        &newest.unwrap_or(&self.base_model).version
    }

    /// Every policy includes the base model, so all of them take this version.
    pub fn commit_base_model(&mut self, given: Option<String>) {
        self.advance(given);
        self.base_model = self.latest.clone();
    }

    pub fn commit_adapters(
        &mut self,
        given: Option<String>,
        added: Vec<String>,
        removed: Option<&str>,
    ) {
        self.advance(given);
        self.adapters.retain(|name, _| Some(name.as_str()) != removed);
        self.adapters.extend(added.into_iter().map(|name| (name, self.latest.clone())));
    }

    fn advance(&mut self, given: Option<String>) {
        let next_number = self.highest_number + 1;
        let version = given.unwrap_or_else(|| next_number.to_string());
        // Half the range, which counting up will never get through.
        let number =
            version.parse().ok().filter(|&number| number < u64::MAX / 2 || number == next_number);
        self.highest_number = self.highest_number.max(number.unwrap_or(0));
        self.latest = Commit { order: self.latest.order + 1, version };
    }
}
