//! The denoising loop. A request goes through it in waves, so that its working memory does not
//! grow with its number of samples.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Instant;

use rollflow_kernels::Download;

use super::batcher::Desk;
use super::inputs::{Inputs, PromptSource, classes};
use super::recipe::Recipe;
use super::recorder::{self, Recorder};
use super::task::Previews;
use super::wave::{Cohort, Wave};
use crate::engine::Engine;
use crate::error::{Computed, Result};
use crate::layers::Pass;
use crate::models::denoisers::Prompt;
use crate::pipelines::Conditions;
use crate::progress::{Progress, Report, Unit};
use crate::rollout::request::{Output, Side};
use crate::rollout::{Array, Arrays, ElementType, values};
use crate::weights::Stack;

pub struct Job<'a> {
    engine: &'a Engine,
    recipe: &'a Recipe,
    inputs: &'a Inputs<'a>,
    stack: &'a Stack,
    recorder: Recorder<'a>,
    desk: &'a Desk,
    previews: Option<&'a Previews>,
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

/// A cohort before its prompts are encoded.
struct Part<'a> {
    /// One for each side.
    prompts: Vec<PromptSource<'a>>,
    rows: Vec<usize>,
    /// The groups that have these prompts. If they are split, only the first part lists them.
    groups: Vec<usize>,
}

impl<'a> Job<'a> {
    pub fn new(
        engine: &'a Engine,
        recipe: &'a Recipe,
        inputs: &'a Inputs<'a>,
        stack: &'a Stack,
        desk: &'a Desk,
        previews: Option<&'a Previews>,
        report: Report<'a>,
    ) -> Self {
        let (recorder, done) =
            (Recorder::new(recipe, engine.kernels(), inputs.tensors), Done::default());
        Self { engine, recipe, inputs, stack, recorder, desk, previews, report, progress: 0, done }
    }

    pub async fn run(mut self) -> Result<Done> {
        self.advance(0);
        for parts in self.waves() {
            let mut clock = Instant::now();
            let cohorts = self.encode(&parts).await?;
            self.lap("encode", &mut clock);
            let mut wave = Wave::new(self.recipe, self.inputs, self.engine.kernels(), cohorts);
            self.denoise(&mut wave).await?;
            self.lap("denoise", &mut clock);
            if self.recipe.request.wants(Output::Pixels) {
                self.decode(&wave).await?;
                self.lap("decode", &mut clock);
            }
        }
        Ok(Done { tensors: self.recorder.tensors, ..self.done })
    }

    fn pass(&self) -> Pass<'a> {
        self.engine.pass(std::slice::from_ref(self.stack))
    }

    fn waves(&self) -> Vec<Vec<Part<'a>>> {
        let (recipe, size) = (self.recipe, self.recipe.request.group_size());
        let prompts = |group| -> Vec<_> {
            recipe.sides().iter().map(|&side| self.inputs.prompt(group, side)).collect()
        };
        // Enough cohorts to fill a batch even while all siblings still share their evaluations.
        let (most_parts, most_rows) =
            (recipe.batching.size.div_ceil(recipe.sides().len()), recipe.batching.rows);
        let (mut waves, mut rows_in_wave) = (Vec::<Vec<Part>>::new(), 0);
        for (prompts, mut groups) in classes(0..recipe.groups(), prompts) {
            let rows: Vec<usize> =
                groups.iter().flat_map(|group| group * size..(group + 1) * size).collect();
            for rows in rows.chunks(most_rows) {
                let part = Part {
                    prompts: prompts.clone(),
                    rows: rows.to_vec(),
                    groups: std::mem::take(&mut groups),
                };
                rows_in_wave += rows.len();
                match waves.last_mut() {
                    Some(wave) if wave.len() < most_parts && rows_in_wave <= most_rows => {
                        wave.push(part)
                    }
                    _ => {
                        waves.push(vec![part]);
                        rows_in_wave = rows.len();
                    }
                }
            }
        }
        waves
    }

    async fn encode(&mut self, parts: &[Part<'a>]) -> Result<Vec<Cohort>> {
        let mut prepared: HashMap<&PromptSource, Rc<Prompt>> = HashMap::new();
        let mut cohorts = Vec::new();
        for part in parts {
            let mut prompts = Vec::new();
            for (source, &side) in part.prompts.iter().zip(self.recipe.sides()) {
                let conditions = self.conditions(source, side, &part.groups)?;
                if !prepared.contains_key(source) {
                    let prompt = self.engine.pipeline.prepare(self.pass(), &conditions)?;
                    prepared.insert(source, Rc::new(prompt));
                }
                prompts.push(prepared[source].clone());
                self.desk.give_way().await;
            }
            let (positive, negative) = (prompts[0].clone(), prompts.get(1).cloned());
            cohorts.push(Cohort { rows: part.rows.clone(), positive, negative });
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
        let encoded = self.engine.encode(
            text,
            self.recipe.request.max_sequence_length.unwrap_or(0),
            self.stack,
        )?;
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

    async fn denoise(&mut self, wave: &mut Wave<'_>) -> Result<()> {
        for step in self.recipe.steps() {
            if step == 0 || self.recipe.is_replay {
                wave.seat(step, &mut self.recorder)?;
            }
            let evaluations = wave.choose(step, self.stack);
            self.done.evaluations += evaluations.len() as u64;
            let velocities = self.desk.evaluate(evaluations).await;
            let due = self.previews_due(step);
            wave.record(step, &velocities, !due.is_empty(), &mut self.recorder)?;
            self.recorder.end_round()?;
            self.preview(wave, &due)?;
            self.advance(wave.latents().map(|(rows, _)| rows.len()).sum());
        }
        self.recorder.settle()
    }

    fn previews_due(&self, step: usize) -> Vec<usize> {
        let (count, steps) =
            (self.previews.map_or(0, |own| own.count), self.recipe.timesteps.len());
        (0..count).filter(|number| (number + 1) * steps / (count + 1) == step).collect()
    }

    fn preview(&self, wave: &Wave, numbers: &[usize]) -> Result<()> {
        let wanted = self.previews.filter(|_| !numbers.is_empty());
        let Some((previews, estimate)) = wanted.and_then(|own| Some((own, wave.first_estimate()?)))
        else {
            return Ok(());
        };
        let decoded = self.engine.pipeline.decode(self.pass(), estimate)?;
        let decoded =
            self.engine.kernels().download(&decoded).and_then(Download::wait).computed()?;
        let mut pixels = Array::zeros(ElementType::U8, decoded.dims());
        pixels.set(&[], &recorder::exposed(values(&decoded)?, 255.0));
        numbers.iter().for_each(|&number| (previews.send)(number, pixels.clone()));
        Ok(())
    }

    async fn decode(&mut self, wave: &Wave<'_>) -> Result<()> {
        for (rows, latent) in wave.latents() {
            self.desk.give_way().await;
            self.recorder.pixels(rows, &self.engine.pipeline.decode(self.pass(), latent)?)?;
            self.recorder.end_round()?;
            self.advance(rows.len());
        }
        self.recorder.settle()
    }

    fn lap(&mut self, stage: &str, clock: &mut Instant) {
        let seconds = std::mem::replace(clock, Instant::now()).elapsed().as_secs_f64();
        *self.done.timings.entry(stage.to_owned()).or_default() += seconds;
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
