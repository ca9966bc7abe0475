//! A request for text that is under way: its sequences, and what each batch adds to its transcript.

use std::rc::Rc;
use std::time::Instant;

use rollflow_kernels::{Choice, Draw, Drawn};
use sha2::{Digest, Sha256};

use super::sequence::Sequence;
use super::task::Task;
use super::transcript::Sample;
use crate::engine::{Engine, Outcome};
use crate::error::{Error, ErrorKind, Result};
use crate::interrupt::CancelFlag;
use crate::pipelines::LanguageModel;
use crate::rollout::Provenance;
use crate::rollout::tokens::Finish;
use crate::weights::LoraStack;

pub struct Running<'a> {
    task: Rc<Task<'a>>,
    pub(super) stack: LoraStack,
    pub(super) sequences: Vec<Sequence>,
    pub(super) cancelled: CancelFlag,
    provenance: Provenance,
    since: Instant,
    pub result: Option<Result<Outcome>>,
}

impl<'a> Running<'a> {
    pub fn start(engine: &Engine, task: Rc<Task<'a>>, cancelled: CancelFlag) -> Self {
        let ((stack, provenance), result) = match engine.choose(task.fields.lora.as_deref()) {
            Ok(chosen) => (chosen, None),
            Err(error) => ((LoraStack::default(), engine.provenance.clone()), Some(Err(error))),
        };
        let sequences = if result.is_none() { sequences(&task, &provenance) } else { Vec::new() };
        Self { task, stack, sequences, cancelled, provenance, since: Instant::now(), result }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.result = Some(Err(error));
    }

    /// Frees a sequence's pages. It will be computed again, to the same bits.
    pub(super) fn retract(&mut self, at: usize) {
        let sequence = &mut self.sequences[at];
        (sequence.computed, sequence.pages) = (0, Vec::new());
        self.task.transcript.samples()[sequence.rows.clone()]
            .iter_mut()
            .for_each(|own| own.retractions += 1);
    }

    pub(super) fn note_recalled(&self, at: usize, tokens: usize) {
        let sequence = &self.sequences[at];
        for sample in self.task.transcript.samples()[sequence.rows.clone()]
            .iter_mut()
            .filter(|own| own.drawn.is_empty())
        {
            sample.cached_tokens = sequence.computed.min(sample.cached_tokens + tokens);
        }
    }

    /// What is wanted of a sequence's next `count` positions, each with its place among those.
    pub(super) fn draws(&self, at: usize, count: usize) -> Vec<(usize, Draw)> {
        let Sequence { rows, ids, prompt, unscored, goes_on, computed, .. } = &self.sequences[at];
        let scored = unscored.start..unscored.end.min(computed + count + 1);
        let scores = scored.map(|place| {
            (
                place - 1 - computed,
                self.task.draw(&ids[..place], *prompt, Choice::Given(ids[place])),
            )
        });
        // Siblings share the adjustments, which may be a vocabulary long.
        let next = (*goes_on && computed + count == ids.len())
            .then(|| self.task.draw(ids, *prompt, Choice::Likeliest));
        let drawn = rows.clone().filter_map(|row| {
            Some((
                count - 1,
                Draw { choice: self.task.choice(row, ids.len() - prompt), ..next.clone()? },
            ))
        });
        scores.chain(drawn).collect()
    }

    /// Records the answers to a sequence's [`draws`](Self::draws), once it has advanced. Returns the
    /// sequences that part from it.
    pub(super) fn record(
        &mut self,
        language: &LanguageModel,
        at: usize,
        answers: Vec<Drawn>,
    ) -> Result<Vec<Sequence>> {
        if answers.iter().any(|own| !own.log_prob.is_finite()) {
            return Err(Error::new(
                ErrorKind::Overflow,
                "a log-probability came to NaN or infinity",
            ));
        }
        let (task, sequence) = (&self.task, &mut self.sequences[at]);
        let (mut samples, mut answers) = (task.transcript.samples(), answers.into_iter());
        // Its client may have been answered already.
        if task.transcript.has_ended() {
            return Ok(Vec::new());
        }
        while !sequence.unscored.is_empty()
            && sequence.unscored.start <= sequence.computed
            && let Some(score) = answers.next()
        {
            for sample in &mut samples[sequence.rows.clone()] {
                if task.given.is_some() { &mut sample.drawn } else { &mut sample.prompt_scores }
                    .push(score.clone());
            }
            sequence.unscored.start += 1;
        }
        let Some(first) = answers.next() else { return Ok(Vec::new()) };
        let mut siblings = Vec::from_iter((0..answers.len()).map(|_| sequence.clone()));
        let rows = sequence.rows.clone();
        for ((row, own), drawn) in rows
            .zip([sequence].into_iter().chain(&mut siblings))
            .zip([first].into_iter().chain(answers))
        {
            let (sample, version, is_stop) =
                (&mut samples[row], &self.provenance.weight_version, task.stops_at(drawn.token));
            if sample.versions.last().is_none_or(|(last, _)| last != version) {
                sample.versions.push((version.clone(), sample.drawn.len()));
            }
            own.ids.push(drawn.token);
            sample.drawn.push(drawn);
            sample.read(&language.tokenizer, &task.fields, &own.ids, is_stop)?;
            (own.rows, own.goes_on) = (row..row + 1, sample.finish.is_none());
        }
        task.transcript.changed.notify_one();
        Ok(siblings)
    }

    /// Drops the sequences that are done, and once all are, has its result.
    pub(super) fn settle(&mut self) {
        if self.result.is_some() {
            return self.sequences.clear();
        }
        if self.task.resumes() && self.task.transcript.has_ended() {
            self.sequences.clear();
        }
        for done in self.sequences.extract_if(.., |own| own.is_done()) {
            for sample in &mut self.task.transcript.samples()[done.rows] {
                sample.finish.get_or_insert(Finish::Length { length: sample.drawn.len() });
            }
        }
        if self.sequences.is_empty() {
            self.task.transcript.end();
            self.result = Some(
                self.task.outcome(self.provenance.clone(), self.since.elapsed().as_secs_f64()),
            );
        }
    }
}

/// The work that is left in a task's transcript.
fn sequences(task: &Task, provenance: &Provenance) -> Vec<Sequence> {
    let (fields, mut samples) = (&task.fields, task.transcript.samples());
    if !task.resumes() {
        *samples = vec![Sample::default(); task.rows()];
    }
    let adapters = provenance.adapters.iter().map(|own| format!("{} {};", own.checksum, own.scale));
    let (root, mut all) =
        (Sha256::digest(adapters.collect::<String>()).into(), Vec::<Sequence>::new());
    for (row, sample) in samples.iter_mut().enumerate().filter(|(_, own)| own.finish.is_none()) {
        let prompt = &fields.input_ids.as_deref().unwrap_or_default()[row / fields.group_size()];
        let is_fresh = sample.drawn.is_empty() && task.given.is_none();
        if is_fresh {
            // Those that it has may be from other weights.
            sample.prompt_scores.clear();
        }
        sample.retractions += usize::from(!sample.drawn.is_empty());
        if let Some(group) =
            all.last_mut().filter(|_| is_fresh && !row.is_multiple_of(fields.group_size()))
        {
            group.rows.end += 1;
            continue;
        }
        let given = task.given.as_ref().map_or(&[][..], |rows| &rows[row]);
        let ids: Vec<u32> = prompt
            .iter()
            .chain(given)
            .copied()
            .chain(sample.drawn.iter().map(|own| own.token))
            .collect();
        let unscored = match task.reports.prompt_from.filter(|_| is_fresh) {
            Some(from) => from.saturating_add(1).min(prompt.len())..prompt.len(),
            None => prompt.len()..prompt.len() + given.len(),
        };
        let goes_on = task.given.is_none() && fields.max_new_tokens > Some(0);
        all.push(Sequence {
            rows: row..row + 1,
            ids,
            prompt: prompt.len(),
            unscored,
            goes_on,
            computed: 0,
            pages: Vec::new(),
            prefixes: vec![root],
        });
    }
    all
}
