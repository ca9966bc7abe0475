//! What a request has written so far. It outlasts an abort or a retraction, and can be read meanwhile.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use rollflow_kernels::Drawn;
use tokio::sync::Notify;

use crate::checkpoint::LlmTokenizer;
use crate::error::Result;
use crate::rollout::request::Fields;
use crate::rollout::tokens::Finish;
use crate::sync::lock;

/// Some tokenizers decode a token differently at the start of a text.
const CONTEXT_TOKENS: usize = 5;

#[derive(Default)]
pub struct Transcript {
    samples: Mutex<Vec<Sample>>,
    has_ended: AtomicBool,
    /// Told after every batch that added to it.
    pub changed: Arc<Notify>,
}

impl Transcript {
    pub fn new(rows: usize, changed: Arc<Notify>) -> Self {
        Self {
            samples: Mutex::new(vec![Sample::default(); rows]),
            has_ended: false.into(),
            changed,
        }
    }

    pub fn samples(&self) -> MutexGuard<'_, Vec<Sample>> {
        lock(&self.samples)
    }

    /// Whether nothing more will be written.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub(super) fn end(&self) {
        self.has_ended.store(true, Relaxed);
    }

    /// Ends the unfinished samples where they are. Any thread may call it, even during a batch.
    pub fn abort(&self, why: &str) {
        let mut samples = self.samples();
        self.end();
        for sample in samples.iter_mut() {
            sample.finish.get_or_insert_with(|| Finish::Abort { message: why.to_owned() });
        }
        self.changed.notify_one();
    }
}

#[derive(Clone, Default)]
pub struct Sample {
    pub drawn: Vec<Drawn>,
    /// Of the prompt's tokens after the first that was asked about.
    pub prompt_scores: Vec<Drawn>,
    pub finish: Option<Finish>,
    /// Each weight version, and the first token that it made.
    pub versions: Vec<(String, usize)>,
    pub cached_tokens: usize,
    pub retractions: usize,
    text: String,
    /// How much of the text can no longer become part of a stop string.
    settled: usize,
    /// Among the sequence's ids: where decoding starts from, and the first whose text is not yet taken.
    window: Option<(usize, usize)>,
}

impl Sample {
    /// A copy that has only the tokens from `first` on, and the prompt's scores if that is all of them.
    pub fn since(&self, first: usize) -> Self {
        Self {
            drawn: self.drawn[first..].to_vec(),
            prompt_scores: if first == 0 { self.prompt_scores.clone() } else { Vec::new() },
            finish: self.finish.clone(),
            versions: self.versions.clone(),
            text: self.text.clone(),
            ..*self
        }
    }

    /// It only ever grows, by whole characters.
    pub fn text(&self) -> &str {
        if self.finish.is_some() { &self.text } else { &self.text[..self.settled] }
    }

    /// Adds the text of the newest of `ids`, and ends the sample if that is due. `is_stop` says
    /// whether that token is one to stop at.
    pub(super) fn read(
        &mut self,
        vocabulary: &LlmTokenizer,
        fields: &Fields,
        ids: &[u32],
        is_stop: bool,
    ) -> Result<()> {
        let (length, trims, last) =
            (self.drawn.len(), fields.no_stop_trim != Some(true), ids.len() - 1);
        let is_full = Some(length) == fields.max_new_tokens;
        let (start, taken) =
            *self.window.get_or_insert((last.saturating_sub(CONTEXT_TOKENS), last));
        let decode =
            |end| vocabulary.decode(&ids[start..end], fields.skip_special_tokens == Some(true));
        let now = decode(if is_stop && trims { last } else { ids.len() })?;
        if is_stop || is_full || !now.ends_with(char::REPLACEMENT_CHARACTER) {
            let common: usize = decode(taken)?
                .chars()
                .zip(now.chars())
                .take_while(|(one, other)| one == other)
                .map(|(own, _)| own.len_utf8())
                .sum();
            self.text += &now[common..];
            self.window = Some((if common < now.len() { taken } else { start }, ids.len()));
        }

        let (stops, fresh) =
            (fields.stop.as_deref().unwrap_or_default(), &self.text[self.settled..]);
        let found = stops
            .iter()
            .filter_map(|stop| Some((fresh.find(stop)?, stop)))
            .min_by_key(|(at, stop)| at + stop.len());
        self.finish = match found {
            Some((at, stop)) => {
                self.text.truncate(self.settled + at + if trims { 0 } else { stop.len() });
                Some(Finish::Stop { matched: stop.as_str().into() })
            }
            None if is_stop => Some(Finish::Stop { matched: ids[last].into() }),
            None => {
                let could_begin = |&(at, _): &(usize, char)| {
                    stops.iter().any(|stop| stop.starts_with(&fresh[at..]))
                };
                self.settled +=
                    fresh.char_indices().find(could_begin).map_or(fresh.len(), |(at, _)| at);
                is_full.then_some(Finish::Length { length })
            }
        };
        Ok(())
    }
}
