//! Where each sample's prompt, latents and noise come from.
//!
//! A source is named before it is read, and equal names mean equal bits. That is how the loop
//! knows which samples are still identical.

use std::collections::HashMap;
use std::hash::Hash;

use rollflow_kernels::Kernels;
use rollflow_kernels::Tensor;

use super::recipe::Recipe;
use crate::error::{Computed, Result};
use crate::rollout::request::{PICTURES, Rng, Side};
use crate::rollout::{Array, Arrays, Slice, Trajectory};
use crate::samplers::noise;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source<'a> {
    Seed(u64),
    Given(Slice<'a>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PromptSource<'a> {
    Text(&'a str),
    Given(Vec<(&'static str, Slice<'a>)>),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PictureSource<'a> {
    Pixels(Slice<'a>),
    Latent(Slice<'a>),
}

pub struct Inputs<'a> {
    recipe: &'a Recipe,
    pub tensors: &'a Arrays,
    /// A replay's latents, and the positions that they are at.
    stored: Option<(&'a Array, Vec<usize>)>,
}

impl<'a> Inputs<'a> {
    pub fn for_rollout(recipe: &'a Recipe, tensors: &'a Arrays) -> Self {
        Self { recipe, tensors, stored: None }
    }

    pub fn for_replay(recipe: &'a Recipe, trajectory: &'a Trajectory) -> Result<Self> {
        let stored = (trajectory.required("latents")?, trajectory.header.request.positions());
        Ok(Self { recipe, tensors: &trajectory.tensors, stored: Some(stored) })
    }

    pub fn prompt(&self, group: usize, side: Side) -> PromptSource<'a> {
        let request = &self.recipe.request;
        let texts =
            if side == Side::Positive { &request.prompts } else { &request.negative_prompts };
        match texts {
            Some(texts) if !side.is_given(self.tensors) => PromptSource::Text(&texts[group]),
            _ => {
                let slice =
                    |&name: &&'static str| (name, self.tensors[&side.tensor(name)].at(&[group]));
                PromptSource::Given(self.recipe.conditions.iter().map(slice).collect())
            }
        }
    }

    pub fn pictures(&self, group: usize) -> Vec<PictureSource<'a>> {
        let source = |[picture, latent]: &[&str; 2]| match self.tensors.get(*latent) {
            Some(latents) => PictureSource::Latent(latents.at(&[group])),
            None => PictureSource::Pixels(self.tensors[*picture].at(&[group])),
        };
        PICTURES[..self.recipe.pictures].iter().map(source).collect()
    }

    /// The latent that `step` starts from: a rollout's first, or any of a replay's.
    pub fn start(&self, row: usize, step: usize) -> Source<'a> {
        let request = &self.recipe.request;
        self.stored(row, step).unwrap_or_else(|| match self.tensors.get("initial_latents") {
            Some(given) if given.shape()[0] == self.recipe.rows => Source::Given(given.at(&[row])),
            Some(given) => Source::Given(given.at(&[row / request.group_size()])),
            None => Source::Seed(
                request.initial_seeds.as_ref().map_or(self.seed(row), |seeds| seeds[row]),
            ),
        })
    }

    /// What decides a stochastic step: its noise in a rollout, its result in a replay.
    pub fn outcome(&self, row: usize, step: usize) -> Option<Source<'a>> {
        let column = self.recipe.column(step)?;
        self.stored(row, step + 1).or(Some(
            match (self.tensors.get("step_noise"), &self.recipe.request.step_seeds) {
                (Some(given), _) => Source::Given(given.at(&[row, column])),
                (None, Some(seeds)) => Source::Seed(seeds[row][column]),
                (None, None) => Source::Seed(noise::step_seed(self.seed(row), step)),
            },
        ))
    }

    pub fn read(&self, kernels: &Kernels, source: Source) -> Result<Tensor> {
        match source {
            Source::Given(slice) => kernels.upload_unrounded(&slice.tensor()?).computed(),
            Source::Seed(seed) => {
                let rng = self.recipe.request.rng.unwrap_or(Rng::Chacha);
                noise::randn(kernels, rng, seed, &self.recipe.latent_shape)
            }
        }
    }

    fn seed(&self, row: usize) -> u64 {
        self.recipe.request.seeds.as_deref().unwrap_or_default()[row]
    }

    fn stored(&self, row: usize, position: usize) -> Option<Source<'a>> {
        let (latents, positions) = self.stored.as_ref()?;
        Some(Source::Given(latents.at(&[row, positions.binary_search(&position).ok()?])))
    }
}

/// Sorts `items` into classes of equal keys, in order of first appearance.
pub fn classes<K: Clone + Eq + Hash>(
    items: impl IntoIterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<(K, Vec<usize>)> {
    let (mut classes, mut places) = (Vec::new(), HashMap::new());
    for item in items {
        let place = *places.entry(key(item)).or_insert_with_key(|key: &K| {
            classes.push((key.clone(), Vec::new()));
            classes.len() - 1
        });
        classes[place].1.push(item);
    }
    classes
}
