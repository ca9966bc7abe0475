//! Where each sample's prompt, images, latent and noise come from.
//!
//! A source is named before it is read, and equal sources give equal bits. That is how the loop
//! knows which samples are still identical, and computes them once.

use std::collections::HashMap;
use std::hash::Hash;

use rollflow_kernels::{Kernels, Tensor};

use crate::error::{Computed, Result};
use crate::request::{DiffusionParams, IMAGES, INPAINTING_MASK, Slice, Task};
use crate::samplers::noise;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum LatentSource<'a> {
    Seed(u64),
    Given(Slice<'a>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PromptSource<'a> {
    Text(&'a str),
    Encoded(Vec<(&'static str, Slice<'a>)>),
}

/// It has pixels, a latent or both. The VAE runs only if it has no latent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ImageSource<'a> {
    pub pixels: Option<Slice<'a>>,
    pub latent: Option<Slice<'a>>,
}

impl DiffusionParams {
    /// One for each CFG branch.
    pub fn prompt_sources(&self, prompt: usize) -> Vec<PromptSource<'_>> {
        let Self { fields, tensors, conditioning, .. } = self;
        if self.task == Task::Decode {
            return Vec::new();
        }
        let texts = [&fields.prompts, &fields.negative_prompts];
        let sources = fields.cfg_branches().iter().zip(texts).map(|(branch, texts)| match texts {
            Some(texts) if !branch.is_given(tensors) => PromptSource::Text(&texts[prompt]),
            _ => {
                let slice = |name| (name, tensors[&branch.tensor(name)].at(&[prompt]));
                PromptSource::Encoded(conditioning.names.iter().copied().map(slice).collect())
            }
        });
        sources.collect()
    }

    pub fn image_sources(&self, prompt: usize) -> Vec<ImageSource<'_>> {
        let slice = |name| self.tensors.get(name).map(|array| array.at(&[prompt]));
        let images = IMAGES[..self.conditioning.images.len()].iter();
        images
            .map(|names| ImageSource { pixels: slice(names.pixels), latent: slice(names.latent) })
            .collect()
    }

    pub fn mask_source(&self, prompt: usize) -> Option<Slice<'_>> {
        self.tensors.get(INPAINTING_MASK).map(|masks| masks.at(&[prompt]))
    }

    /// The latent that `step` starts from: a rollout's first, or any of a replay's.
    pub fn start_source(&self, row: usize, step: usize) -> LatentSource<'_> {
        let Self { fields, tensors, shapes, .. } = self;
        let seeds = fields.initial_seeds.as_deref().unwrap_or(fields.sample_seeds());
        self.replayed(row, step).unwrap_or_else(|| match tensors.get("initial_latents") {
            Some(given) if given.shape()[0] == shapes.num_samples => {
                LatentSource::Given(given.at(&[row]))
            }
            Some(given) => LatentSource::Given(given.at(&[row / fields.group_size()])),
            None => LatentSource::Seed(seeds[row]),
        })
    }

    /// What decides a stochastic step: its noise in a rollout, its result in a replay.
    pub fn step_outcome(&self, row: usize, step: usize) -> Option<LatentSource<'_>> {
        let Self { fields, tensors, .. } = self;
        let among_run = fields.sde_column(row, step)?;
        // Given noise has a column for each step of the whole window, or for each that runs.
        let window = fields.sde_window(row / fields.group_size());
        let in_window = window.partition_point(|&earlier| earlier < step);
        let column = |width: usize| if width == window.len() { in_window } else { among_run };
        let noise = match (tensors.get("step_noise"), &fields.step_seeds) {
            (Some(given), _) => LatentSource::Given(given.at(&[row, column(given.shape()[1])])),
            (None, Some(seeds)) => LatentSource::Seed(seeds[row][column(seeds[row].len())]),
            (None, None) => LatentSource::Seed(noise::step_seed(fields.sample_seeds()[row], step)),
        };
        self.replayed(row, step + 1).or(Some(noise))
    }

    /// A replay leaves a sample out of the steps that it returns nothing of.
    pub fn takes_step(&self, row: usize, step: usize) -> bool {
        self.task != Task::Replay
            || self.fields.sde_column(row, step).is_some()
            || self.outputs.velocity_steps.binary_search(&step).is_ok()
    }

    fn replayed(&self, row: usize, position: usize) -> Option<LatentSource<'_>> {
        let latents = self.tensors.get("latents").filter(|_| self.task == Task::Replay)?;
        let column = self.outputs.positions.binary_search(&position).ok()?;
        Some(LatentSource::Given(latents.at(&[row, column])))
    }

    pub fn read_latent(&self, kernels: &Kernels, source: LatentSource) -> Result<Tensor> {
        match source {
            LatentSource::Given(slice) => kernels.upload_unrounded(&slice.tensor()?).computed(),
            LatentSource::Seed(seed) => noise::randn(kernels, self.rng, seed, &self.shapes.latent),
        }
    }
}

/// Groups `indices` by their keys, in order of first appearance.
pub fn group_by<K: Clone + Eq + Hash>(
    indices: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<(K, Vec<usize>)> {
    let mut groups = Vec::new();
    let mut positions = HashMap::new();
    for index in indices {
        let position = *positions.entry(key(index)).or_insert_with_key(|key: &K| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[position].1.push(index);
    }
    groups
}
