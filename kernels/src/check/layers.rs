//! The cases for linear layers, activations and norms.

use candle_core::{DType, Result};

use super::Trial;
use crate::{
    Activation, Conv3x3, GroupNorm, Linear, Lora, Matrix, Modulation, Norm, NormKind, Rows, Tensor,
};

const ACTIVATIONS: [Activation; 6] = [
    Activation::Relu,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::QuickGelu,
    Activation::Tanh,
];

/// Rows, inputs and outputs.
const GEMM_SHAPES: [(usize, usize, usize); 7] = [
    (1, 1, 1),
    (1, 513, 17),
    (5, 7, 3),
    (37, 72, 136),
    (11, 1030, 113),
    (23, 64, 130),
    (775, 9, 33),
];

pub fn linear(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (rows, inputs, outputs) in GEMM_SHAPES {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let weight = trial.matrix(outputs, inputs, dtype)?;
            let x = trial.tensor(&[rows, inputs + 3])?.narrow(1, 2, inputs)?;
            trial.record(&kernels.linear(&x, Linear::new(&weight, None))?)?;
        }
    }

    let weight = trial.weight(152, 1104)?;
    let parts = [3, 14, 3, 3, 1, 3].map(|rows| trial.tensor(&[rows, 1104]));
    let parts = parts.into_iter().collect::<Result<Vec<_>>>()?;
    let linear = |x: &Tensor| kernels.linear(x, Linear::new(&weight, None));
    // A CPU takes a batch in one GEMM. A GPU batches only samples of one size, and must repeat its bits.
    let batch = linear(&kernels.concat(&parts.iter().collect::<Vec<_>>(), 0)?)?;
    let mut first = 0;
    for part in &parts {
        let rows = part.dims()[0];
        let in_batch =
            if kernels.is_gpu() { linear(part)? } else { batch.narrow(0, first, rows)? };
        trial.expect_same(&in_batch, &linear(part)?)?;
        first += rows;
    }
    Ok(())
}

pub fn fused_linear(trial: &mut Trial) -> Result<()> {
    for (case, (rows, inputs, outputs)) in GEMM_SHAPES.into_iter().enumerate() {
        let x = trial.tensor(&[rows, inputs])?;
        let weight = trial.weight(outputs, inputs)?;
        let bias = trial.around(&[outputs], 0.0, 1.0)?;
        let residual = trial.tensor(&[rows, outputs])?;
        let gates = trial.around(&[3, 2 * outputs], 0.0, 1.0)?.narrow(1, outputs, outputs)?;
        let index: Vec<u32> = (0..rows as u32).map(|row| (row / 4).pow(2) % 3).collect();
        let plain = Linear::new(&weight, Some(&bias));
        let activated = Linear { activation: ACTIVATIONS.get(case).copied(), ..plain };
        let (gate, residual) = (Some(Rows::indexed(&gates, &index)), Some(Rows::each(&residual)));
        let unbiased = Linear { bias: None, ..activated };
        let gated = Linear { gate, residual, ..activated };
        for op in [activated, unbiased, Linear { residual, ..plain }, gated] {
            trial.record(&trial.kernels.linear(&x, op)?)?;
        }
    }
    Ok(())
}

pub fn loras(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for ((rows, inputs, outputs), rank) in GEMM_SHAPES.into_iter().zip([1, 3, 16, 32, 17, 8, 5]) {
        let x = trial.tensor(&[rows, inputs])?;
        let bias = trial.around(&[outputs], 0.0, 1.0)?;
        let weight = trial.weight(outputs, inputs)?;
        let down = trial.matrix(rank, inputs, DType::F32)?;
        let ups = [trial.weight(outputs, rank)?, trial.matrix(outputs, rank, DType::F16)?];
        let lora = |up, scale, rows| Lora { down: &down, up, scale, rows };
        let plain =
            Linear { activation: Some(Activation::GeluTanh), ..Linear::new(&weight, Some(&bias)) };
        let with = |x: &Tensor, loras: &[Lora]| kernels.linear(x, Linear { loras, ..plain });

        let first = if trial.is_for_gpu() { 0 } else { rows / 3 };
        let y = with(&x, &[lora(&ups[0], 0.75, 0..rows), lora(&ups[1], -0.5, first..rows)])?;
        trial.record(&y)?;
        let zero = match kernels.is_gpu() {
            true => Matrix::for_gpu(&trial.place(&Tensor::zeros((outputs, rank), DType::F32)?)?)?,
            false => Matrix::from_rows(&vec![0f32; outputs * rank], outputs, rank),
        };
        trial.expect_same(&with(&x, &[lora(&zero, 2.0, 0..rows)])?, &with(&x, &[])?)?;
        if !kernels.is_gpu() {
            let pairs = [lora(&ups[0], 0.75, 0..1), lora(&ups[1], -0.5, 0..1)];
            trial.expect_same(
                &y.narrow(0, rows - 1, 1)?,
                &with(&x.narrow(0, rows - 1, 1)?, &pairs)?,
            )?;
        }
    }
    Ok(())
}

pub fn magnitude_and_addend(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (rows, inputs, outputs) in [(1, 7, 3), (53, 70, 131)] {
        let x = trial.tensor(&[rows, inputs])?;
        let weight = trial.weight(outputs, inputs)?;
        let [down, up] = [trial.weight(4, inputs)?, trial.weight(outputs, 4)?];
        let magnitude = trial.around(&[outputs], 0.0, 0.5)?;
        let addend = trial.tensor(&[rows, outputs + 2])?.narrow(1, 1, outputs)?;
        let loras = [Lora { down: &down, up: &up, scale: 0.75, rows: 0..rows }];
        let plain = Linear { activation: Some(Activation::Silu), ..Linear::new(&weight, None) };
        let adapted = Linear { magnitude: Some(&magnitude), addend: Some(&addend), ..plain };
        trial.record(&kernels.linear(&x, adapted)?)?;
        trial.record(&kernels.linear(&x, Linear { loras: &loras, ..adapted })?)?;
        trial.record(&kernels.multiply(&addend, &magnitude)?)?;
    }
    Ok(())
}

pub fn batched_linear(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (samples, rows, inputs, outputs) in [(2, 1, 72, 24), (4, 37, 328, 136), (3, 5, 7, 3)] {
        let x = trial.tensor(&[samples * rows, inputs])?;
        let (weight, bias) = (trial.weight(outputs, inputs)?, trial.tensor(&[outputs])?);
        let (down, up) = (trial.weight(16, inputs)?, trial.weight(outputs, 16)?);
        let linear = |x: &Tensor, samples| {
            let loras = &[Lora { down: &down, up: &up, scale: 0.3, rows: 0..x.dim(0)? }];
            let activation = Some(Activation::GeluTanh);
            let plain = Linear::new(&weight, Some(&bias));
            kernels.linear(x, Linear { loras, activation, samples, ..plain })
        };
        let together = linear(&x, samples)?;
        trial.record(&together)?;
        for (x, in_batch) in x.chunk(samples, 0)?.iter().zip(together.chunk(samples, 0)?) {
            trial.expect_same(&in_batch, &linear(x, 1)?)?;
        }
    }
    Ok(())
}

/// cuBLASLt may refuse a GEMM that adds to its output, and that must not change a later plain one.
pub fn history(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let [rows, inputs, outputs] = [9, 64, 184];
    let (x, bias) = (trial.tensor(&[rows, inputs])?, trial.tensor(&[outputs])?);
    let weight = trial.weight(outputs, inputs)?;
    let down = trial.weight(8, inputs)?;
    let up = trial.weight(outputs, 8)?;
    let plain =
        Linear { activation: Some(Activation::GeluTanh), ..Linear::new(&weight, Some(&bias)) };
    let loras = &[Lora { down: &down, up: &up, scale: 0.5, rows: 0..rows }];
    let before = kernels.linear(&x, plain)?;
    trial.record(&kernels.linear(&x, Linear { loras, ..plain })?)?;
    trial.expect_same(&kernels.linear(&x, plain)?, &before)
}

pub fn unrounded_linear(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for (rows, inputs, outputs) in [(1, 3, 1), (2, 256, 24), (3, 1030, 37)] {
        let (x, bias) = (trial.unrounded(&[rows, inputs])?, trial.unrounded(&[outputs])?);
        let weight = trial.unrounded_matrix(outputs, inputs)?;
        let op = Linear { activation: Some(Activation::Silu), ..Linear::new(&weight, Some(&bias)) };
        let y = kernels.linear(&x, op)?;
        trial.expect_same(&y.get(rows - 1)?, &kernels.linear(&x.narrow(0, rows - 1, 1)?, op)?)?;
        let sum = kernels.add(&y, &trial.tensor(&[rows, outputs])?)?;
        trial.record(&sum)?;
    }
    Ok(())
}

/// Each result is a small difference of large terms, so it shows whether those were rounded.
pub fn unrounded_modulation(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    for width in [7, 72] {
        let index = [1, 1, 0];
        let table = |values: Tensor| kernels.upload_unrounded(&values);
        let shifts = table(trial.draw(&[2, width], -50.0, 0.4)?)?;
        let scales = table(trial.draw(&[2, width], 49.0, 0.4)?)?;
        let ones = trial.around(&[3, width], 1.0, 0.0)?;
        let weight = table(trial.draw(&[width], 1.0, 0.003)?)?;
        let (shift, scale) = (Rows::indexed(&shifts, &index), Rows::indexed(&scales, &index));
        let modulation = Some(Modulation { shift, scale });
        let op = Norm { weight: Some(&weight), modulation, ..Norm::new(NormKind::Rms, 0.0) };
        trial.record(&kernels.norm(&ones, op)?)?;

        // The layer's output is exactly its bias, which is 1.
        let zeros = kernels.zeros(&[3, width])?;
        let weight = trial.weight(width, width)?;
        let bias = ones.get(0)?;
        let residual = trial.around(&[3, width], -49.0, 0.0)?;
        let (gate, residual) = (Some(scale), Some(Rows::each(&residual)));
        let op = Linear { gate, residual, ..Linear::new(&weight, Some(&bias)) };
        trial.record(&kernels.linear(&zeros, op)?)?;
    }
    Ok(())
}

pub fn activations(trial: &mut Trial) -> Result<()> {
    let sweep = (-2000..=2000).map(|step| step as f32 / 100.0);
    let x = Tensor::vector(sweep.chain([-1e6, -100.0, 100.0, 1e6]))?;
    let x = trial.place(&x.reshape((5, ()))?)?;
    for activation in ACTIVATIONS {
        let y = trial.kernels.activate(&x, activation)?;
        trial.record(&y)?;
        trial.expect_same(&y.get(3)?, &trial.kernels.activate(&x.narrow(0, 3, 1)?, activation)?)?;
        let halves = trial.around(&[7, 42], 0.0, 1.0)?.chunk(2, 1)?;
        trial.record(&trial.kernels.gated(&halves[0], activation, &halves[1])?)?;
    }
    for (width, inner) in [(5, 21), (16, 48)] {
        let (left, x) = (trial.tensor(&[7, width])?, trial.around(&[7, 2 * inner], 0.0, 1.0)?);
        trial.record(&trial.kernels.concat_swiglu(&left, x)?)?;
    }
    Ok(())
}

pub fn norms(trial: &mut Trial) -> Result<()> {
    for (rows, width) in [(1, 1), (3, 15), (7, 64), (600, 49), (9, 136), (2, 1537)] {
        let x = trial.around(&[rows, width], 3.0, 2.0)?;
        let (weight, bias) = (trial.tensor(&[width])?, trial.tensor(&[width])?);
        let table = trial.tensor(&[2, 2 * width])?.chunk(2, 1)?;
        let index: Vec<u32> = (0..rows).map(|row| (3 * row / rows % 2) as u32).collect();
        let modulation = |first: usize| {
            let [shift, scale] = [0, 1].map(|part| Rows::indexed(&table[part], &index[first..]));
            Some(Modulation { shift, scale })
        };
        for kind in [NormKind::Layer, NormKind::Rms] {
            let plain = Norm::new(kind, 1e-6);
            let affine = Norm { weight: Some(&weight), bias: Some(&bias), ..plain };
            let from = |first| {
                let op = Norm { modulation: modulation(first), ..plain };
                trial.kernels.norm(&x.narrow(0, first, rows - first)?, op)
            };
            let (together, alone) = (from(0)?, from(rows - 1)?);
            trial.record(&trial.kernels.norm(&x, plain)?)?;
            trial.record(&trial.kernels.norm(&x, affine)?)?;
            let activated = Norm { activation: Some(Activation::Silu), ..affine };
            trial.record(&trial.kernels.norm(&x, activated)?)?;
            trial.record(&together)?;
            trial.expect_same(&together.get(rows - 1)?, &alone)?;
        }
    }
    Ok(())
}

pub fn qk_norm_rope(trial: &mut Trial) -> Result<()> {
    for (tokens, heads, head_dim) in [(5, 3, 2), (37, 2, 12), (9, 5, 64), (3, 3, 128)] {
        let cos_sin = trial.cos_sin(tokens, head_dim)?;
        let wider = trial.tensor(&[tokens, heads * head_dim + 3])?;
        trial
            .record(&trial.kernels.rope_neox(&wider.narrow(1, 1, heads * head_dim)?, &cos_sin)?)?;
        // Most models normalise each head by itself, and WAN all of a token's together.
        for rows_per_token in [heads, 1] {
            let width = heads * head_dim / rows_per_token;
            let x = trial.tensor(&[tokens * rows_per_token, width])?;
            let weight = trial.tensor(&[width])?;
            let from = |first: usize| {
                let rope = Some(&cos_sin.narrow(0, first, tokens - first)?);
                let op = Norm { weight: Some(&weight), rope, ..Norm::new(NormKind::Rms, 1e-6) };
                let x = x.narrow(0, first * rows_per_token, (tokens - first) * rows_per_token)?;
                trial.kernels.norm(&x, op)?.reshape((tokens - first, ()))
            };
            let (together, alone) = (from(0)?, from(tokens - 1)?);
            trial.record(&together)?;
            trial.expect_same(&together.get(tokens - 1)?, &alone)?;
        }
    }
    Ok(())
}

pub fn group_norm(trial: &mut Trial) -> Result<()> {
    let shapes = [(1, 6, 2, 0.0), (300, 24, 1, 0.0), (999, 40, 8, 50.0), (70, 531, 1, 1.0)];
    for (pixels, channels, groups, mean) in shapes {
        let x = trial.around(&[pixels, channels], mean, 2.0)?;
        let (weight, bias) = (trial.tensor(&[channels])?, trial.tensor(&[channels])?);
        let op = GroupNorm { groups, eps: 1e-6, weight: &weight, bias: &bias };
        trial.record(&trial.kernels.group_norm(&x, op)?)?;
    }
    Ok(())
}

pub fn convolution(trial: &mut Trial) -> Result<()> {
    let shapes = [(1, 1, 2, 1), (5, 3, 4, 3), (7, 10, 34, 70), (37, 41, 6, 17), (9, 15, 72, 136)];
    for (height, width, inputs, outputs) in shapes {
        let x = trial.tensor(&[height, width, inputs])?;
        let weight = trial.weight(outputs, inputs * 9)?;
        let bias = trial.tensor(&[outputs])?;
        let (scale, shift) = (trial.tensor(&[inputs])?, trial.tensor(&[inputs])?);
        let norm = Some(GroupNorm { groups: 1, eps: 1e-6, weight: &scale, bias: &shift });
        let residual = trial.tensor(&[height, width, outputs])?;
        let plain = Conv3x3::new(&weight, &bias);
        let fused = Conv3x3 { norm, residual: Some(&residual), ..plain };
        let doubled = trial.tensor(&[2 * height, 2 * width, outputs])?;
        let upsampled = Conv3x3 { upsample: true, ..plain };
        for op in [plain, fused, upsampled, Conv3x3 { residual: Some(&doubled), ..upsampled }] {
            trial.record(&trial.kernels.conv3x3(&x, op)?)?;
        }
    }
    Ok(())
}

pub fn causal_convolution(trial: &mut Trial) -> Result<()> {
    for (height, width, inputs, outputs) in [(1, 2, 3, 2), (6, 9, 21, 35), (11, 5, 48, 16)] {
        let frames =
            (0..3).map(|_| trial.tensor(&[height, width, inputs])).collect::<Result<Vec<_>>>()?;
        let weight = trial.weight(outputs, inputs * 27)?;
        let bias = trial.tensor(&[outputs])?;
        for (count, frame) in frames.iter().enumerate() {
            let op = Conv3x3 { past_frames: &frames[..count], ..Conv3x3::new(&weight, &bias) };
            for lag in 0..frames.len() - count {
                trial.record(&trial.kernels.conv3x3(frame, Conv3x3 { lag, ..op })?)?;
            }
        }
    }
    Ok(())
}
