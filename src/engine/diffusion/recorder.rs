//! The tensors of a result, filled in row by row.

use candle_core::Tensor;

use super::recipe::Recipe;
use crate::error::{Result, failed};
use crate::pipelines::Conditions;
use crate::rollout::request::{Output, PixelType, Side};
use crate::rollout::{Array, Arrays, ElementType, values};

pub struct Recorder<'a> {
    recipe: &'a Recipe,
    positions: Vec<usize>,
    pub tensors: Arrays,
}

/// The tensors that have a row for each sample.
pub fn layout(recipe: &Recipe) -> Vec<(&'static str, ElementType, Vec<usize>)> {
    let (request, rows) = (&recipe.request, recipe.rows);
    let latents = |count: usize| [&[rows, count], recipe.latent_shape.as_slice()].concat();
    let latent_type = request.latent_dtype.map_or(ElementType::F32, ElementType::from);
    let pixel_type = if request.pixel_dtype == Some(PixelType::F32) {
        ElementType::F32
    } else {
        ElementType::U8
    };
    let scored = request.sde_steps().len();
    let tensors = [
        (!recipe.is_replay).then(|| ("latents", latent_type, latents(request.positions().len()))),
        request.sde.is_some().then(|| ("log_probs", ElementType::F32, vec![rows, scored])),
        request.wants(Output::Means).then(|| ("means", ElementType::F32, latents(scored))),
        request
            .wants(Output::Pixels)
            .then(|| ("pixels", pixel_type, [&[rows], recipe.pixel_shape.as_slice()].concat())),
    ];
    tensors.into_iter().flatten().collect()
}

impl<'a> Recorder<'a> {
    pub fn new(recipe: &'a Recipe, given: &Arrays) -> Self {
        let blank = |(name, element, shape): (&str, _, Vec<usize>)| {
            (name.to_owned(), Array::zeros(element, &shape))
        };
        let mut tensors: Arrays = layout(recipe).into_iter().map(blank).collect();
        if !recipe.is_replay {
            let stds = recipe.step_stds();
            tensors.extend(
                recipe.request.sde.as_ref().map(|_| ("step_std".to_owned(), Array::floats(&stds))),
            );
            // Nothing else could give a replay the driver's own conditions.
            let conditions = given.iter().filter(|(name, _)| Side::of(name).is_some());
            tensors.extend(conditions.map(|(name, array)| (name.clone(), array.clone())));
        }
        Self { recipe, positions: recipe.request.positions(), tensors }
    }

    /// Stores `tensor` for each of `rows`, if the result has `name` at all.
    fn fill(&mut self, name: &str, rows: &[usize], column: usize, tensor: &Tensor) -> Result<()> {
        if let Some(array) = self.tensors.get_mut(name) {
            let values = values(tensor)?;
            rows.iter().for_each(|&row| array.set(&[row, column], &values));
        }
        Ok(())
    }

    pub fn latent(&mut self, rows: &[usize], position: usize, latent: &Tensor) -> Result<()> {
        match self.positions.binary_search(&position) {
            Ok(column) => self.fill("latents", rows, column, latent),
            Err(_) => Ok(()),
        }
    }

    pub fn score(
        &mut self,
        rows: &[usize],
        column: usize,
        log_prob: f32,
        mean: &Tensor,
    ) -> Result<()> {
        if let Some(log_probs) = self.tensors.get_mut("log_probs") {
            rows.iter().for_each(|&row| log_probs.set(&[row, column], &[log_prob]));
        }
        self.fill("means", rows, column, mean)
    }

    pub fn pixels(&mut self, rows: &[usize], decoded: &Tensor) -> Result<()> {
        let Some(pixels) = self.tensors.get_mut("pixels") else { return Ok(()) };
        let mut values = values(decoded)?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(failed!("decoding sample {} gave NaN or infinity", rows[0]));
        }
        let white = if pixels.element_type() == ElementType::U8 { 255.0 } else { 1.0 };
        values.iter_mut().for_each(|value| *value = value.clamp(0.0, 1.0) * white);
        rows.iter().for_each(|&row| pixels.set(&[row], &values));
        Ok(())
    }

    /// Stores conditions that the engine encoded, if they were asked for.
    pub fn conditions(
        &mut self,
        groups: &[usize],
        side: Side,
        conditions: &Conditions,
    ) -> Result<()> {
        if !self.recipe.request.wants(Output::Conditions) {
            return Ok(());
        }
        for (name, tensor) in conditions {
            let blank = || {
                Array::zeros(ElementType::F32, &[&[self.recipe.groups()], tensor.dims()].concat())
            };
            let (array, values) =
                (self.tensors.entry(side.tensor(name)).or_insert_with(blank), values(tensor)?);
            groups.iter().for_each(|&group| array.set(&[group], &values));
        }
        Ok(())
    }
}
