//! The denoising loop. A request goes through it in waves, so that its working memory does not
//! grow with its number of distinct prompts.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Instant;

use super::denoiser::Denoiser;
use super::inputs::{Inputs, PromptSource, classes};
use super::recipe::Recipe;
use super::recorder::Recorder;
use super::wave::{Cohort, Wave};
use crate::engine::Engine;
use crate::error::{Computed, Result};
use crate::models::denoisers::Prompt;
use crate::pipelines::Conditions;
use crate::progress::{Progress, Report, Unit};
use crate::rollout::Arrays;
use crate::rollout::request::{Output, Side};

pub struct Job<'a> {
    engine: &'a Engine,
    recipe: &'a Recipe,
    inputs: &'a Inputs<'a>,
    recorder: Recorder<'a>,
    report: Report<'a>,
    /// Steps and decodes that are done, each counted once for every row that it served.
    progress: usize,
    done: Done,
}

#[derive(Default)]
pub struct Done {
    pub tensors: Arrays,
    pub evaluations: u64,
    pub warnings: Vec<String>,
    pub timings: BTreeMap<String, f64>,
}

/// The prompts of a cohort, one for each side, and the groups that have them.
type Class<'a> = (Vec<PromptSource<'a>>, Vec<usize>);

impl<'a> Job<'a> {
    pub fn new(
        engine: &'a Engine,
        recipe: &'a Recipe,
        inputs: &'a Inputs<'a>,
        report: Report<'a>,
    ) -> Self {
        let recorder = Recorder::new(recipe, &engine.kernels, inputs.tensors);
        Self { engine, recipe, inputs, recorder, report, progress: 0, done: Done::default() }
    }

    pub fn run(mut self) -> Result<Done> {
        let (recipe, inputs) = (self.recipe, self.inputs);
        let prompts =
            |group| recipe.sides().iter().map(|&side| inputs.prompt(group, side)).collect();
        let classes: Vec<Class> = classes(0..recipe.groups(), prompts);
        self.advance(0);
        // Enough cohorts to fill a batch even while all siblings still share their evaluations.
        for classes in classes.chunks(recipe.batching.size.div_ceil(recipe.sides().len())) {
            let cohorts = self.timed("encode", |job| job.encode(classes))?;
            let mut wave = Wave::new(recipe, inputs, &self.engine.kernels, cohorts);
            self.timed("denoise", |job| job.denoise(&mut wave))?;
            if recipe.request.wants(Output::Pixels) {
                self.timed("decode", |job| job.decode(&wave))?;
            }
        }
        Ok(Done { tensors: self.recorder.tensors, ..self.done })
    }

    fn encode(&mut self, classes: &[Class<'a>]) -> Result<Vec<Cohort>> {
        let mut prepared: HashMap<&PromptSource, Rc<Prompt>> = HashMap::new();
        let mut cohorts = Vec::new();
        for (sources, groups) in classes {
            let mut prompts = Vec::new();
            for (source, &side) in sources.iter().zip(self.recipe.sides()) {
                let conditions = self.conditions(source, side, groups)?;
                if !prepared.contains_key(source) {
                    prepared.insert(
                        source,
                        Rc::new(self.engine.pipeline.prepare(self.engine.pass(), &conditions)?),
                    );
                }
                prompts.push(prepared[source].clone());
            }
            let size = self.recipe.request.group_size();
            let rows = groups.iter().flat_map(|group| group * size..(group + 1) * size).collect();
            cohorts.push(Cohort {
                rows,
                positive: prompts[0].clone(),
                negative: prompts.get(1).cloned(),
            });
        }
        Ok(cohorts)
    }

    fn conditions(
        &mut self,
        source: &PromptSource,
        side: Side,
        groups: &[usize],
    ) -> Result<Conditions> {
        let text = match source {
            PromptSource::Given(slices) => {
                return slices.iter().map(|(name, slice)| Ok((*name, slice.tensor()?))).collect();
            }
            PromptSource::Text(text) => text,
        };
        let encoded =
            self.engine.encode(text, self.recipe.request.max_sequence_length.unwrap_or(0))?;
        if !encoded.warnings.is_empty() {
            let kind = if side == Side::Positive { "prompt" } else { "negative prompt" };
            let cut = encoded.warnings.join("; ");
            self.done
                .warnings
                .extend(groups.iter().map(|group| format!("{kind} {group} was truncated: {cut}")));
        }
        self.recorder.conditions(groups, side, &encoded.conditions)?;
        Ok(encoded.conditions)
    }

    fn denoise(&mut self, wave: &mut Wave) -> Result<()> {
        let denoiser = Denoiser { engine: self.engine, batching: self.recipe.batching };
        for step in self.recipe.steps() {
            if step == 0 || self.recipe.is_replay {
                wave.seat(step, &mut self.recorder)?;
            }
            let evaluations = wave.choose(step);
            self.done.evaluations += evaluations.len() as u64;
            let velocities = denoiser.evaluate(&evaluations).computed()?;
            wave.record(step, &velocities, &mut self.recorder)?;
            self.recorder.end_round()?;
            self.advance(wave.latents().map(|(rows, _)| rows.len()).sum());
        }
        self.recorder.settle()
    }

    fn decode(&mut self, wave: &Wave) -> Result<()> {
        for (rows, latent) in wave.latents() {
            self.recorder
                .pixels(rows, &self.engine.pipeline.decode(self.engine.pass(), latent)?)?;
            self.recorder.end_round()?;
            self.advance(rows.len());
        }
        self.recorder.settle()
    }

    fn timed<T>(&mut self, stage: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let result = work(self);
        *self.done.timings.entry(stage.to_owned()).or_default() += start.elapsed().as_secs_f64();
        result
    }

    fn advance(&mut self, rows: usize) {
        self.progress += rows;
        let stages =
            self.recipe.steps().len() + usize::from(self.recipe.request.wants(Output::Pixels));
        let task = if self.recipe.is_replay { "replaying" } else { "sampling" };
        let (done, total) = (self.progress as u64, (stages * self.recipe.rows) as u64);
        (self.report)(Progress { task, done, total, unit: Unit::Items });
    }
}
