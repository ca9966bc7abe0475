//! Where each sample's prompt, images, latent and noise come from.
//!
//! A source is named before it is read, and equal sources give equal bits. That is how the loop
//! knows which samples are still identical, and computes them once.

use std::collections::HashMap;
use std::hash::Hash;

use rollflow_kernels::{Kernels, Tensor};

use crate::error::{Computed, Result};
use crate::request::{CfgBranch, DiffusionParams, IMAGES, Slice};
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

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ImageSource<'a> {
    Pixels(Slice<'a>),
    Latent(Slice<'a>),
}

pub struct Inputs<'a> {
    params: &'a DiffusionParams,
}

impl<'a> Inputs<'a> {
    pub fn new(params: &'a DiffusionParams) -> Self {
        Self { params }
    }

    pub fn prompt(&self, prompt: usize, branch: CfgBranch) -> PromptSource<'a> {
        let DiffusionParams { fields, tensors, conditioning, .. } = self.params;
        let texts = match branch {
            CfgBranch::Positive => &fields.prompts,
            CfgBranch::Negative => &fields.negative_prompts,
        };
        match texts {
            Some(texts) if !branch.is_given(tensors) => PromptSource::Text(&texts[prompt]),
            _ => {
                let slice =
                    |&name: &&'static str| (name, tensors[&branch.tensor(name)].at(&[prompt]));
                PromptSource::Encoded(conditioning.names.iter().map(slice).collect())
            }
        }
    }

    pub fn images(&self, prompt: usize) -> Vec<ImageSource<'a>> {
        let tensors = &self.params.tensors;
        let images = IMAGES[..self.params.conditioning.num_images].iter();
        let sources = images.map(|names| match tensors.get(names.latent) {
            Some(latents) => ImageSource::Latent(latents.at(&[prompt])),
            None => ImageSource::Pixels(tensors[names.pixels].at(&[prompt])),
        });
        sources.collect()
    }

    /// The latent that `step` starts from: a rollout's first, or any of a replay's.
    pub fn start(&self, row: usize, step: usize) -> LatentSource<'a> {
        let DiffusionParams { fields, tensors, shapes, .. } = self.params;
        self.replayed(row, step).unwrap_or_else(|| match tensors.get("initial_latents") {
            Some(given) if given.shape()[0] == shapes.num_samples => {
                LatentSource::Given(given.at(&[row]))
            }
            Some(given) => LatentSource::Given(given.at(&[row / fields.group_size()])),
            None => LatentSource::Seed(
                fields.initial_seeds.as_deref().unwrap_or(fields.sample_seeds())[row],
            ),
        })
    }

    /// What decides a stochastic step: its noise in a rollout, its result in a replay.
    pub fn step_outcome(&self, row: usize, step: usize) -> Option<LatentSource<'a>> {
        let DiffusionParams { fields, tensors, schedule, .. } = self.params;
        let column = schedule.sde_column(step)?;
        self.replayed(row, step + 1).or(Some(
            match (tensors.get("step_noise"), &fields.step_seeds) {
                (Some(given), _) => LatentSource::Given(given.at(&[row, column])),
                (None, Some(seeds)) => LatentSource::Seed(seeds[row][column]),
                (None, None) => {
                    LatentSource::Seed(noise::step_seed(fields.sample_seeds()[row], step))
                }
            },
        ))
    }

    fn replayed(&self, row: usize, position: usize) -> Option<LatentSource<'a>> {
        let latents = self.params.tensors.get("latents").filter(|_| self.params.is_replay)?;
        let column = self.params.outputs.positions.binary_search(&position).ok()?;
        Some(LatentSource::Given(latents.at(&[row, column])))
    }

    pub fn read(&self, kernels: &Kernels, source: LatentSource) -> Result<Tensor> {
        match source {
            LatentSource::Given(slice) => kernels.upload_unrounded(&slice.tensor()?).computed(),
            LatentSource::Seed(seed) => {
                noise::randn(kernels, self.params.rng, seed, &self.params.shapes.latent)
            }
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
