//! The denoising loop. A request goes through it in waves, so that its working memory does not
//! grow with its number of samples.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Instant;

use rollflow_kernels::Download;
use rollflow_kernels::Tensor;

use super::batcher::Desk;
use super::inputs::{Inputs, PictureSource, PromptSource, classes};
use super::recipe::Recipe;
use super::recorder::{self, Recorder};
use super::skipping::{Observation, Skipping};
use super::stages;
use super::task::Extras;
use super::wave::{Cohort, Wave};
use crate::engine::Engine;
use crate::error::{Computed, Result};
use crate::layers::ForwardContext;
use crate::models::denoisers::PreparedPrompt;
use crate::pipelines::Conditions;
use crate::progress::{Progress, Report, Unit};
use crate::rollout::request::{Output, PICTURES, Side};
use crate::rollout::{Array, Arrays, ElementType, values};
use crate::weights::LoraStack;

pub struct Job<'a> {
    engine: &'a Engine,
    recipe: &'a Recipe,
    inputs: &'a Inputs<'a>,
    stack: &'a LoraStack,
    recorder: Recorder<'a>,
    desk: &'a Desk,
    extras: &'a Extras,
    report: Report<'a>,
    /// Steps and decodes that are done, each counted once for every row that it served.
    progress: usize,
    /// So that a picture that many prompts have is encoded once.
    last_pictures: [Option<(PictureSource<'a>, Tensor)>; PICTURES.len()],
    done: Done,
}

#[derive(Default)]
pub struct Done {
    pub tensors: Arrays,
    pub evaluations: u64,
    pub observations: Vec<Observation>,
    pub warnings: Vec<String>,
    pub timings: BTreeMap<String, f64>,
}

/// A cohort before its prompts are encoded.
struct Part<'a> {
    /// One for each side.
    prompts: Vec<PromptSource<'a>>,
    pictures: Vec<PictureSource<'a>>,
    rows: Vec<usize>,
    /// The groups that have all these. If they are split, only the first part lists them.
    groups: Vec<usize>,
}

impl<'a> Job<'a> {
    pub fn new(
        engine: &'a Engine,
        recipe: &'a Recipe,
        inputs: &'a Inputs<'a>,
        stack: &'a LoraStack,
        desk: &'a Desk,
        extras: &'a Extras,
        report: Report<'a>,
    ) -> Self {
        let (recorder, done) =
            (Recorder::new(recipe, engine.kernels(), inputs.tensors), Done::default());
        Self {
            engine,
            recipe,
            inputs,
            stack,
            recorder,
            desk,
            extras,
            report,
            progress: 0,
            last_pictures: <_>::default(),
            done,
        }
    }

    pub async fn run(mut self) -> Result<Done> {
        self.advance(0);
        for parts in self.waves() {
            let mut clock = Instant::now();
            let (cohorts, conditions) = self.encode(&parts).await?;
            self.lap("encode", &mut clock);
            let mut wave = Wave::new(self.recipe, self.inputs, self.engine.kernels(), cohorts);
            self.denoise(&mut wave, &parts, &conditions).await?;
            self.lap("denoise", &mut clock);
            if self.recipe.request.wants(Output::Pixels) {
                self.decode(&wave).await?;
                self.lap("decode", &mut clock);
            }
        }
        Ok(Done { tensors: self.recorder.tensors, ..self.done })
    }

    fn pass(&self) -> ForwardContext<'a> {
        self.engine.pass(std::slice::from_ref(self.stack))
    }

    fn waves(&self) -> Vec<Vec<Part<'a>>> {
        let (recipe, size) = (self.recipe, self.recipe.request.group_size());
        let sources = |group| -> (Vec<_>, _) {
            (
                recipe.sides().iter().map(|&side| self.inputs.prompt(group, side)).collect(),
                self.inputs.pictures(group),
            )
        };
        let (most_parts, most_rows) = (recipe.batching.cohorts, recipe.batching.rows);
        let (mut waves, mut rows_in_wave) = (Vec::<Vec<Part>>::new(), 0);
        for ((prompts, pictures), mut groups) in classes(0..recipe.groups(), sources) {
            let rows: Vec<usize> =
                groups.iter().flat_map(|group| group * size..(group + 1) * size).collect();
            for rows in rows.chunks(most_rows) {
                let part = Part {
                    prompts: prompts.clone(),
                    pictures: pictures.clone(),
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

    /// Returns cohorts that have no prompts yet, and each one's conditions by side.
    async fn encode(&mut self, parts: &[Part<'a>]) -> Result<(Vec<Cohort>, Vec<Vec<Conditions>>)> {
        let (mut cohorts, mut conditions) = (Vec::new(), Vec::new());
        for part in parts {
            let (mut own, mut pictures) = (Vec::new(), Vec::new());
            for (source, &side) in part.prompts.iter().zip(self.recipe.sides()) {
                own.push(self.conditions(source, side, &part.groups)?);
                self.desk.give_way().await;
            }
            for (number, &source) in part.pictures.iter().enumerate() {
                pictures.push(self.picture(source, number, &part.groups)?);
                self.desk.give_way().await;
            }
            conditions.push(own);
            cohorts.push(Cohort { rows: part.rows.clone(), pictures, prompts: Vec::new() });
        }
        Ok((cohorts, conditions))
    }

    fn picture(
        &mut self,
        source: PictureSource<'a>,
        number: usize,
        groups: &[usize],
    ) -> Result<Tensor> {
        let pixels = match source {
            PictureSource::Latent(latent) => return latent.tensor(),
            PictureSource::Pixels(pixels) => pixels,
        };
        let latent = match self.last_pictures[number].take().filter(|(known, _)| *known == source) {
            Some((_, latent)) => latent,
            None => {
                let white = if pixels.element == ElementType::U8 { 255.0 } else { 1.0 };
                let centred =
                    pixels.tensor()?.map_host(|x| x.affine(2.0 / white, -1.0)).computed()?;
                self.engine.pipeline().encode_image(
                    self.pass(),
                    &centred,
                    self.recipe.pixel_shape[0],
                )?
            }
        };
        self.last_pictures[number] = Some((source, latent.clone()));
        self.recorder.condition(groups, PICTURES[number][1].to_owned(), &latent)?;
        Ok(latent)
    }

    /// Each part's prompts, as an expert keeps them.
    fn prepare(
        &self,
        expert: usize,
        wave: &Wave,
        parts: &[Part<'a>],
        conditions: &[Vec<Conditions>],
    ) -> Result<Vec<Vec<Rc<PreparedPrompt>>>> {
        let is_shown = self.engine.pipeline().defaults.image.is_condition();
        let (mut prepared, mut all) = (HashMap::new(), Vec::new());
        for (cohort, (part, conditions)) in parts.iter().zip(conditions).enumerate() {
            let (count, mut own) = (if is_shown { part.pictures.len() } else { 0 }, Vec::new());
            for (source, conditions) in part.prompts.iter().zip(conditions) {
                own.push(match prepared.entry((source, &part.pictures[..count])) {
                    Entry::Occupied(known) => Rc::clone(known.get()),
                    Entry::Vacant(place) => {
                        let (given, shape) = (
                            (conditions, &wave.pictures(cohort)[..count]),
                            &self.recipe.latent_shape,
                        );
                        let prompt =
                            stages::prepare(self.engine, expert, self.stack, given, shape)?;
                        place.insert(Rc::new(prompt)).clone()
                    }
                });
            }
            all.push(own);
        }
        Ok(all)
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
        for (name, tensor) in &encoded.conditions {
            self.recorder.condition(groups, side.tensor(name), tensor)?;
        }
        Ok(encoded.conditions)
    }

    async fn denoise(
        &mut self,
        wave: &mut Wave<'_>,
        parts: &[Part<'a>],
        conditions: &[Vec<Conditions>],
    ) -> Result<()> {
        let (recipe, mut expert) = (self.recipe, None);
        for step in recipe.steps() {
            if expert.is_none() || recipe.is_replay {
                wave.seat(step, &mut self.recorder)?;
            }
            if expert.replace(recipe.turns[step].expert) != expert {
                wave.hand_over(self.prepare(recipe.turns[step].expert, wave, parts, conditions)?);
            }
            let (evaluations, owners) = wave.choose(step, self.stack);
            let (velocities, computed) = match (recipe.request.teacache, evaluations.len()) {
                (None, all) => (self.desk.evaluate(evaluations).await, all),
                (Some(_), _) => {
                    let observations = self.extras.observes.then_some(&mut self.done.observations);
                    let skipping = Skipping {
                        engine: self.engine,
                        recipe,
                        recorder: &mut self.recorder,
                        observations,
                    };
                    skipping.step(self.desk, step, evaluations, owners).await?
                }
            };
            self.done.evaluations += computed as u64;
            let due = self.previews_due(step);
            wave.record(step, &velocities, !due.is_empty(), &mut self.recorder)?;
            self.recorder.end_round()?;
            self.preview(wave, step, &due)?;
            self.advance(wave.latents().map(|(rows, ..)| rows.len()).sum());
        }
        self.recorder.settle()
    }

    fn previews_due(&self, step: usize) -> Vec<usize> {
        let (count, first) = (
            self.extras.previews.as_ref().map_or(0, |own| own.count),
            self.recipe.request.first_step(),
        );
        let steps = self.recipe.timesteps.len() - first;
        let count = count.min(steps);
        (0..count).filter(|number| first + (number + 1) * steps / (count + 1) == step).collect()
    }

    fn preview(&self, wave: &Wave, step: usize, numbers: &[usize]) -> Result<()> {
        let wanted = self.extras.previews.as_ref().filter(|_| !numbers.is_empty());
        let Some((previews, (estimate, pictures))) =
            wanted.and_then(|own| Some((own, wave.first_estimate()?)))
        else {
            return Ok(());
        };
        let Some(frame) = self.engine.pipeline().decode(self.pass(), estimate, pictures)?.next()
        else {
            return Ok(());
        };
        let decoded = frame
            .and_then(|frame| self.engine.kernels().download(&frame))
            .and_then(Download::wait)
            .computed()?;
        let mut pixels = Array::zeros(ElementType::U8, &[&[1], decoded.dims()].concat());
        pixels.set(&[], &recorder::exposed(values(&decoded)?, 255.0));
        let all = self.recipe.steps();
        let steps = (step + 1 - self.recipe.request.first_step(), all.len());
        for &number in numbers {
            (previews.send)(super::Preview { number, steps, pixels: pixels.clone() });
        }
        Ok(())
    }

    async fn decode(&mut self, wave: &Wave<'_>) -> Result<()> {
        for (rows, latent, pictures) in wave.latents() {
            self.desk.give_way().await;
            for (number, frame) in
                self.engine.pipeline().decode(self.pass(), latent, pictures)?.enumerate()
            {
                self.recorder.frame(rows, number, &frame.computed()?)?;
                self.recorder.end_round()?;
                self.desk.give_way().await;
            }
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
