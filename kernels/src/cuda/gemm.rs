//! Launches `gemm.cu` and `gemm_quantized.cu`.

use candle_core::{DType, Result, bail};

use super::dequantize::{self, Quantization};
use super::elementwise::activation_code;
use super::launch::{Kernel, MixedRows, RawRows, THREADS, grid_for, runs, to_i32};
use super::memory::Address;
use super::{Gpu, copy};
use crate::copy::Conversion;
use crate::{Activation, GemmKind, Linear, Matrix, Tensor};

/// The most layers in a launch, and the most weights of all its groups' layers.
pub(crate) const MAX_LAYERS: usize = 3;
const MAX_WEIGHTS: usize = 128;

/// The stages of a tile come to at most this many values.
const STAGED_VALUES: usize = 48 << 10;

/// A multiprocessor does about this many multiply-adds in the time that a value takes to reach it.
const PRODUCTS_PER_LOAD: usize = 75;

/// A kernel, and the rows of x and of weights that its blocks have room for. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Tile {
    name: &'static str,
    rows: usize,
    columns: usize,
    threads: usize,
}

const TILES: [Tile; 6] = [
    Tile { name: "gemm_16", rows: 16, columns: 32, threads: 128 },
    Tile { name: "gemm_32", rows: 32, columns: 32, threads: 128 },
    Tile { name: "gemm_64", rows: 64, columns: 64, threads: 128 },
    Tile { name: "gemm_64_wide", rows: 64, columns: 96, threads: 128 },
    Tile { name: "gemm_128", rows: 128, columns: 128, threads: 128 },
    Tile { name: "gemm_128_wide", rows: 128, columns: 160, threads: THREADS },
];

const QUANTIZED_TILE: Tile = Tile { name: "gemm_quantized", rows: 32, columns: 32, threads: 128 };

/// Each tile of rows widens the weights anew, so for more rows than this they are widened once, first.
const MAX_QUANTIZED_ROWS: usize = 2 * QUANTIZED_TILE.rows;

/// What decides how a GEMM is cut into blocks.
#[derive(Clone, Copy)]
struct Shape<'a> {
    rows: usize,
    /// Of each layer that has blocks of its own.
    outputs: &'a [usize],
    /// Two in a gated GEMM.
    weights_per_output: usize,
    groups: usize,
}

#[derive(Clone, Copy)]
struct Tiling {
    tile: Tile,
    block_outputs: usize,
    grid: [usize; 3],
}

impl Shape<'_> {
    /// Blocks may use fewer columns than their tile has, so that all multiprocessors get their share.
    fn tilings(self, tile: Tile) -> impl Iterator<Item = Tiling> {
        // With many rows, outputs are worth storing in aligned chunks of eight.
        let step = if tile.rows > 32 { 8 } else { 4 / self.weights_per_output };
        // Below one warp's sixteen columns, a block would take no less time.
        let widths = 16 / self.weights_per_output..=tile.columns / self.weights_per_output;
        widths.rev().step_by(step).map(move |block_outputs| {
            let blocks = self.outputs.iter().map(|outputs| outputs.div_ceil(block_outputs)).sum();
            let grid = [self.rows.div_ceil(tile.rows), blocks, self.groups];
            Tiling { tile, block_outputs, grid }
        })
    }

    /// The tiling that leaves the busiest multiprocessor the least to load or to multiply. The first
    /// of `tiles` suits any shape.
    fn best_tiling(self, tiles: &[Tile], multiprocessors: usize) -> Tiling {
        let waves =
            |tiling: &Tiling| tiling.grid.iter().product::<usize>().div_ceil(multiprocessors);
        // A block of eight warps has its multiprocessor to itself, and so overlaps with no other.
        let suits = |tiling: &Tiling| tiling.tile.threads < THREADS || waves(tiling) == 1;
        let time = |tiling @ &Tiling { tile, block_outputs, .. }: &Tiling| {
            let loads = self.rows.min(tile.rows) + block_outputs * self.weights_per_output;
            waves(tiling) * loads.max(tile.rows * tile.columns / PRODUCTS_PER_LOAD)
        };
        let half_filled = tiles.iter().filter(|tile| 2 * self.rows.max(tiles[0].rows) > tile.rows);
        let tilings = half_filled.flat_map(|&tile| self.tilings(tile));
        tilings.filter(suits).min_by_key(time).expect("the smallest tile suits any shape")
    }
}

#[repr(C)]
struct Arguments {
    operands: Operands,
    weights: [Address; MAX_WEIGHTS],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Layer {
    pub x: RawRows,
    pub output: RawRows,
    pub output_f32: Address,
    pub addend: Address,
    pub bias: Address,
    pub magnitude: Address,
    pub outputs: i32,
    pub scale: f32,
    pub quantization: Quantization,
}

impl Layer {
    /// `x` is [`vec_aligned`].
    pub fn new(gpu: &Gpu, x: &Tensor, weight: &Matrix) -> Result<Self> {
        let outputs = to_i32(weight.outputs())?;
        Ok(Self { x: gpu.rows(x)?, outputs, scale: 1.0, ..Self::default() })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Operands {
    pub layers: [Layer; MAX_LAYERS],
    pub residual: RawRows,
    pub gate: MixedRows,
    pub counts: Address,
    pub lists: Address,
    pub rows: i32,
    pub inputs: i32,
    pub layer_count: i32,
    pub is_gated: i32,
    pub block_outputs: i32,
    pub rows_per_input: i32,
    pub activation: i32,
}

impl Operands {
    /// For layers whose inputs all have the shape of `x`.
    pub fn new(x: &Tensor, layers: &[Layer], activation: Option<Activation>) -> Result<Self> {
        if !(1..=MAX_LAYERS).contains(&layers.len()) {
            bail!("a GEMM takes from 1 to {MAX_LAYERS} layers, not {}", layers.len());
        }
        let (rows, inputs) = x.dims2()?;
        Ok(Self {
            layers: std::array::from_fn(|index| layers.get(index).copied().unwrap_or_default()),
            layer_count: layers.len() as i32,
            rows: to_i32(rows)?,
            inputs: to_i32(inputs)?,
            rows_per_input: 1,
            activation: activation_code(activation),
            ..Self::default()
        })
    }

    /// Whether `gemm_quantized` can run: each layer has one type in all groups, with no rotation.
    fn take_quantization(&mut self, weights: &[&Matrix]) -> Result<bool> {
        let count = self.layer_count as usize;
        for (index, layer) in self.layers[..count].iter_mut().enumerate() {
            let first = weights[index];
            let is_uniform = weights[index..]
                .iter()
                .step_by(count)
                .all(|weight| weight.quantization() == first.quantization());
            match first.quantization() {
                Some(quantization) if is_uniform && quantization.rotation().is_none() => {
                    layer.quantization = Quantization::new(quantization, first.inputs())?;
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Queues the GEMM. `weights` has one for each layer of each group, and groups have about
    /// `typical_rows` each.
    ///
    /// # Safety
    ///
    /// Every operand must cover the rows, or with `lists` those that are listed, and its layer's
    /// outputs. The weights must have x's inputs and their layers' outputs. A gated GEMM must have
    /// two layers of one shape.
    pub unsafe fn queue(
        mut self,
        gpu: &Gpu,
        weights: &[&Matrix],
        typical_rows: usize,
    ) -> Result<()> {
        let widens_inside =
            typical_rows <= MAX_QUANTIZED_ROWS && self.take_quantization(weights)?;
        let layers = &self.layers[..self.layer_count as usize];
        let weights_per_output = if self.is_gated == 0 { 1 } else { 2 };
        let outputs = layers.iter().step_by(weights_per_output).map(|layer| layer.outputs as usize);
        let shape = Shape {
            rows: typical_rows,
            outputs: &outputs.collect::<Vec<_>>(),
            weights_per_output,
            groups: weights.len() / layers.len(),
        };
        let tiles = if widens_inside { &[QUANTIZED_TILE][..] } else { &TILES };
        let Tiling { tile, block_outputs, grid } = shape.best_tiling(tiles, gpu.multiprocessors);
        let kernel = Kernel::tensor_core(tile.name, STAGED_VALUES).with_threads(tile.threads);
        let groups = MAX_WEIGHTS / layers.len();
        for (first, weights) in (0..).step_by(groups).zip(weights.chunks(groups * layers.len())) {
            let resident = weights.iter().map(|weight| match widens_inside {
                true => gpu.resident(weight.plain()?),
                false => vec_aligned(gpu, &dequantize::widened(gpu, weight)?),
            });
            let resident = resident.collect::<Result<Vec<_>>>()?;
            let operands = Self {
                block_outputs: block_outputs as i32,
                counts: self.counts + 4 * first,
                lists: self.lists + 4 * first * self.rows as u64,
                ..self
            };
            let mut arguments = Arguments { operands, weights: [0; MAX_WEIGHTS] };
            for (address, weight) in arguments.weights.iter_mut().zip(&resident) {
                *address = gpu.address(weight)?;
            }
            let grid = [grid[0], grid[1], weights.len() / layers.len()];
            // SAFETY: the struct mirrors the kernel's, and the caller vouches for the operands.
            unsafe { gpu.launch(kernel, grid, &arguments)? };
        }
        Ok(())
    }
}

/// A matrix whose rows are whole, aligned chunks of eight.
pub(super) fn vec_aligned(gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
    let x = gpu.resident(x)?;
    if x.dim(1)?.is_multiple_of(8) { copy::aligned(gpu, &x, 16) } else { copy::padded(gpu, &x) }
}

/// The address of a row of an f32 matrix, or zero if there is none.
fn f32_row(gpu: &Gpu, values: Option<&Tensor>, row: usize) -> Result<Address> {
    values.map_or(Ok(0), |values| gpu.address(&values.narrow(0, row, 0)?))
}

/// The sum of each layer's addend and LoRAs in f32, which the layer's GEMM adds to its accumulators.
fn lora_deltas(gpu: &Gpu, x: &Tensor, ops: &[Linear]) -> Result<Vec<Option<Tensor>>> {
    let outline = |op: &Linear| {
        Vec::from_iter(op.loras.iter().map(|lora| (lora.rows.clone(), lora.up.inputs())))
    };
    // Layers share their LoRAs' launches only if those have the same rows and ranks.
    if ops.len() > 1 && ops.iter().any(|op| op.addend.is_some() || outline(op) != outline(&ops[0]))
    {
        let each = ops.chunks(1).map(|op| lora_deltas(gpu, x, op));
        return Ok(each.collect::<Result<Vec<_>>>()?.concat());
    }
    let has_addend = ops[0].addend.is_some();
    if ops[0].loras.is_empty() && !has_addend {
        return Ok(vec![None; ops.len()]);
    }
    let rows = x.dim(0)?;
    let deltas = ops.iter().map(|op| match op.addend {
        Some(addend) => copy::convert(gpu, addend, Conversion::to(DType::F32)),
        None => gpu.empty(&[rows, op.weight.outputs()], DType::F32),
    });
    let deltas = deltas.collect::<Result<Vec<_>>>()?;
    let starts_at_zero = !has_addend && ops[0].loras[0].rows.len() < rows;
    if starts_at_zero {
        deltas.iter().try_for_each(|delta| gpu.clear(delta))?;
    }
    for index in 0..ops[0].loras.len() {
        let loras = Vec::from_iter(ops.iter().map(|op| &op.loras[index]));
        let downs = Vec::from_iter(loras.iter().map(|lora| Linear::new(lora.down, None)));
        let hidden = linears(gpu, &loras[0].input_rows(x)?, &downs)?;
        let hidden = hidden.iter().map(|hidden| vec_aligned(gpu, hidden));
        let hidden = hidden.collect::<Result<Vec<_>>>()?;
        let layers = loras.iter().zip(&hidden).zip(&deltas).map(|((lora, hidden), delta)| {
            let output_f32 = f32_row(gpu, Some(delta), lora.rows.start)?;
            let addend = if has_addend || starts_at_zero || index > 0 { output_f32 } else { 0 };
            Ok(Layer { output_f32, addend, scale: lora.scale, ..Layer::new(gpu, hidden, lora.up)? })
        });
        let operands = Operands::new(&hidden[0], &layers.collect::<Result<Vec<_>>>()?, None)?;
        let ups = Vec::from_iter(loras.iter().map(|lora| lora.up));
        // SAFETY: `Linear::check` checked the LoRAs' shapes and their rows.
        unsafe { operands.queue(gpu, &ups, loras[0].rows.len())? };
    }
    Ok(deltas.into_iter().map(Some).collect())
}

pub(crate) fn linear(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    Ok(linears(gpu, x, &[op])?.remove(0))
}

/// Up to [`MAX_LAYERS`] in one launch. Only a single layer may have more than LoRAs and a bias.
pub(crate) fn linears(gpu: &Gpu, x: &Tensor, ops: &[Linear]) -> Result<Vec<Tensor>> {
    run(gpu, x, ops, false)
}

/// The product of two layers of one shape, of which the first has the activation.
pub(crate) fn gated_linear(gpu: &Gpu, x: &Tensor, ops: [Linear; 2]) -> Result<Tensor> {
    Ok(run(gpu, x, &ops, true)?.remove(0))
}

fn run(gpu: &Gpu, x: &Tensor, ops: &[Linear], is_gated: bool) -> Result<Vec<Tensor>> {
    let (x, rows) = (vec_aligned(gpu, x)?, x.dim(0)?);
    let Linear { activation, gate, residual, gemm_kind, .. } = ops[0];
    let deltas = lora_deltas(gpu, &x, ops)?;
    let dtype = if gemm_kind == GemmKind::BatchInvariantF32 { DType::F32 } else { DType::BF16 };
    let written = if is_gated { &ops[..1] } else { ops };
    let outputs = written.iter().map(|op| gpu.empty(&[rows, op.weight.outputs()], dtype));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let biases = ops.iter().map(|op| gpu.resident_if_any(op.bias)).collect::<Result<Vec<_>>>()?;
    let weights = Vec::from_iter(ops.iter().map(|op| op.weight));
    for run in runs(rows, &[gate, residual]) {
        let x = x.narrow(0, run.start, run.len())?;
        let layer = |index: usize| {
            let mut layer = Layer {
                bias: gpu.dense(biases[index].as_ref(), DType::BF16)?,
                magnitude: gpu.dense(ops[index].magnitude, DType::BF16)?,
                addend: f32_row(gpu, deltas[index].as_ref(), run.start)?,
                ..Layer::new(gpu, &x, weights[index])?
            };
            match outputs.get(index) {
                Some(output) if dtype == DType::BF16 => {
                    layer.output = gpu.rows(output)?.starting_at(run.start);
                }
                output => layer.output_f32 = f32_row(gpu, output, run.start)?,
            }
            Ok(layer)
        };
        let layers = (0..ops.len()).map(layer).collect::<Result<Vec<_>>>()?;
        let operands = Operands {
            gate: gpu.mixed_run_rows(gate, &run)?,
            residual: gpu.run_rows(residual, &run)?,
            is_gated: is_gated.into(),
            ..Operands::new(&x, &layers, activation)?
        };
        // SAFETY: `Linear::check` checked every operand.
        unsafe { operands.queue(gpu, &weights, run.len())? };
    }
    Ok(outputs)
}

#[repr(C)]
struct FloatArguments {
    x: Address,
    weight: Address,
    bias: Address,
    addend: Address,
    magnitude: Address,
    output: Address,
    rows: i32,
    inputs: i32,
    outputs: i32,
    activation: i32,
}

/// For a layer whose weights are f32. So is its result.
pub(crate) fn linear_f32(gpu: &Gpu, x: &Tensor, op: Linear) -> Result<Tensor> {
    if op.gate.is_some() || op.residual.is_some() {
        bail!("on a GPU, a layer in f32 takes no gate or residual");
    }
    let (rows, inputs) = x.dims2()?;
    let outputs = op.weight.outputs();
    let [floats, rounded] =
        [DType::F32, DType::BF16].map(|dtype| copy::convert(gpu, x, Conversion::to(dtype)));
    let floats = floats?;
    let delta = lora_deltas(gpu, &rounded?, &[op])?.remove(0);
    let weight = gpu.resident(op.weight.plain()?)?;
    let bias = gpu.resident_if_any(op.bias)?;
    let output = gpu.empty(&[rows, outputs], DType::F32)?;
    let arguments = FloatArguments {
        x: gpu.address(&floats)?,
        weight: gpu.dense(&weight, DType::F32)?,
        bias: gpu.dense(bias.as_ref(), DType::F32)?,
        addend: gpu.dense(delta.as_ref(), DType::F32)?,
        magnitude: gpu.dense(op.magnitude, DType::BF16)?,
        output: gpu.address(&output)?,
        rows: to_i32(rows)?,
        inputs: to_i32(inputs)?,
        outputs: to_i32(outputs)?,
        activation: activation_code(op.activation),
    };
    // SAFETY: the struct mirrors the kernel's, and `Kernels::linear` checked every operand.
    unsafe { gpu.launch(Kernel::plain("gemm_f32"), grid_for(32 * rows * outputs), &arguments)? };
    Ok(output)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_an_h100(rows: usize, outputs: &[usize], weights_per_output: usize) -> Tiling {
        Shape { rows, outputs, weights_per_output, groups: 1 }.best_tiling(&TILES, 132)
    }

    #[test]
    fn every_layer_of_qwen3_4b_spreads_evenly_over_an_h100() {
        // q, k and v; o and down; gate and up; the head.
        let layers = [(&[4096, 1024, 1024][..], 1), (&[2560], 1), (&[9728], 2), (&[151_936], 1)];
        for (outputs, weights_per_output) in layers {
            for rows in [1, 16, 128, 4096] {
                let Tiling { tile, grid, .. } = on_an_h100(rows, outputs, weights_per_output);
                let blocks = grid[0] * grid[1];
                let busy = blocks as f64 / blocks.next_multiple_of(132) as f64;
                assert!(busy > 0.9, "{rows} rows by {outputs:?} in {blocks} blocks of {tile:?}");
            }
        }
    }

    #[test]
    fn the_check_reaches_every_tile_on_an_h100() {
        use crate::check::llm::{TILED_OUTPUTS, TILED_ROWS};
        assert_eq!(TILED_ROWS.map(|rows| on_an_h100(rows, &[TILED_OUTPUTS], 1).tile), TILES);
    }
}
