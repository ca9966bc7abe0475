//! DoRA: `W′ = m·V/‖V‖`, with `V = W + scale·B·A`.
//!
//! With `g = m/‖V‖`, that adds `(g − 1)·W` and a LoRA whose B has been multiplied by `g`. Both are
//! linear in the adapter's strength, which so gives `W + strength·(W′ − W)`, as in ComfyUI.

use rollflow_kernels::{Isa, Kernels, Linear, Matrix, Rows as Operand, Tensor};

use super::base::BaseModel;
use super::keys::Target;
use crate::checkpoint::Stored;
use crate::error::{Computed, Result, failed, require};
use crate::weights::{AdapterParts, Catalog, LoraPair, Magnitude, TensorSource};

#[derive(Clone)]
pub struct Dora<'a> {
    pub pair: LoraPair<'a>,
    /// The magnitudes' key, which the parts of a fused layer share.
    key: &'a str,
    magnitudes: TensorSource<'a>,
    /// Whether norms are taken by column, as older versions of LyCORIS take them.
    is_by_input: bool,
}

impl<'a> Dora<'a> {
    pub fn new(
        pair: LoraPair<'a>,
        (key, tensor): (&'a str, Stored<'a>),
        (_, rows): &Target,
    ) -> Result<Self> {
        let shape = &pair.layer.1.spec.shape;
        let is_by_input =
            key.ends_with(".dora_scale") && shape.len() == 2 && tensor.shape == [1, shape[1]];
        let is_by_output = tensor.shape.iter().filter(|&&axis| axis != 1).eq([&rows.total]);
        require!(
            is_by_input || is_by_output,
            "{key} has shape {:?}, but its layer has {} outputs",
            tensor.shape,
            rows.total
        );
        let first = if is_by_input { 0 } else { rows.first };
        Ok(Self {
            pair,
            key,
            magnitudes: TensorSource::new(key, tensor)?.starting_at(first),
            is_by_input,
        })
    }

    fn shape(&self) -> [usize; 2] {
        let spec = &self.pair.layer.1.spec;
        [spec.shape[0], spec.inputs()]
    }

    /// The squared norms of V. Our kernels give the same bits on every CPU.
    fn squares(&self, base: &TensorSource) -> Result<Vec<f64>> {
        let LoraPair { layer: (_, param), rank, scale, ref down, ref up, .. } = self.pair;
        let [outputs, inputs] = self.shape();
        let weight = param.spec.widened(base)?;
        let (down, up) = (down.floats(rank * inputs)?, up.floats(outputs * rank)?);
        let transposed = Vec::from_iter(
            (0..inputs * rank).map(|at| scale * down[at % rank * inputs + at / rank]),
        );
        let sum = || {
            let down = Matrix::from_rows(&transposed, inputs, rank);
            let weight = weight.reshape((outputs, inputs))?;
            let op = Linear { residual: Some(Operand::each(&weight)), ..Linear::new(&down, None) };
            Kernels::Fast(Isa::best())
                .linear(&Tensor::from_vec(up, (outputs, rank))?, op)?
                .to_vec2::<f32>()
        };
        let mut squares = vec![0.0; if self.is_by_input { inputs } else { outputs }];
        for (output, row) in sum().computed()?.into_iter().enumerate() {
            let row = row.into_iter().map(|value| f64::from(value).powi(2));
            match self.is_by_input {
                true => squares.iter_mut().zip(row).for_each(|(sum, square)| *sum += square),
                false => squares[output] = row.sum(),
            }
        }
        Ok(squares)
    }

    fn add_to(self, parts: &mut AdapterParts<'a>, squares: &[f64]) -> Result<()> {
        let [outputs, inputs] = self.shape();
        let Self { mut pair, key, magnitudes, is_by_input } = self;
        require!(!squares.contains(&0.0), "{key} divides by the norm of weights that are all zero");
        let magnitudes = magnitudes.floats(squares.len())?.into_iter().zip(squares);
        let gains = Vec::from_iter(
            magnitudes.map(|(magnitude, square)| f64::from(magnitude) / square.sqrt()),
        );
        let changes = Vec::from_iter(gains.iter().map(|gain| (gain - 1.0) as f32));
        let rank = pair.rank;
        if is_by_input {
            let down = pair.down.floats(rank * inputs)?;
            pair.down = TensorSource::computed(key, move |at| down[at] * gains[at % inputs] as f32);
        } else {
            let up = pair.up.floats(outputs * rank)?;
            pair.up = TensorSource::computed(key, move |at| up[at] * gains[at / rank] as f32);
        }
        let values = TensorSource::computed(key, move |at| changes[at]);
        parts.magnitudes.push(Magnitude { layer: pair.layer, is_by_input, values });
        parts.pairs.push(pair);
        Ok(())
    }
}

/// Reads the base weights from their files, one layer at a time.
pub fn resolve<'a>(
    mut doras: Vec<Dora<'a>>,
    base: &BaseModel,
    catalog: &Catalog,
    parts: &mut AdapterParts<'a>,
) -> Result<()> {
    let component_of = |dora: &Dora| dora.pair.layer.1.component;
    doras.sort_by_key(|dora| (component_of(dora).name, dora.key));
    for doras in doras.chunk_by(|one, other| component_of(one).name == component_of(other).name) {
        let component = component_of(&doras[0]);
        let shards = base.unchanged(&component)?;
        let sources = catalog.sources(component, &shards)?;
        let squares_of = |dora: &Dora| {
            let found = sources.iter().find(|(_, param, _)| param.name == dora.pair.layer.1.name);
            dora.squares(&found.ok_or_else(|| failed!("{} has no weight", dora.key))?.2)
        };
        for fused in doras.chunk_by(|one, other| one.key == other.key) {
            let squares = fused.iter().map(squares_of).collect::<Result<Vec<_>>>()?;
            for (dora, part_squares) in fused.iter().zip(&squares) {
                // A column runs through all parts of a fused layer.
                let whole = |column: usize| squares.iter().map(|part| part[column]).sum();
                let squares = if dora.is_by_input {
                    &Vec::from_iter((0..part_squares.len()).map(whole))
                } else {
                    part_squares
                };
                dora.clone().add_to(parts, squares)?;
            }
        }
        shards.check_unchanged()?;
    }
    Ok(())
}
