//! The cases for quantized weights. Each must give the bits of a plain matrix of the same values.

use candle_core::{DType, Result};
use half::f16;

use super::Trial;
use crate::{
    Activation, BlockType, ByteType, ComputeDtype, Expert, FusedMoe, GemmKind, Linear, Matrix,
    QuantType, Scaled, Tensor,
};

const INT8: Scaled = Scaled { byte: ByteType::Int8, group_size: None, rotation: None };

const SCALED: [Scaled; 5] = [
    INT8,
    Scaled { rotation: Some(16), ..INT8 },
    Scaled { rotation: Some(256), ..INT8 },
    Scaled { byte: ByteType::Fp8E4M3, group_size: Some(24), ..INT8 },
    Scaled { byte: ByteType::Fp8E5M2, ..INT8 },
];

struct Pair {
    quantized: Matrix,
    plain: Matrix,
}

/// Any bytes make a block, once its scales are small enough to keep a sum near 1.
fn random_row(trial: &mut Trial, quantization: QuantType, inputs: usize) -> Result<Vec<u8>> {
    let spread = (inputs as f32).sqrt().recip();
    let mut row = vec![0; quantization.row_bytes(inputs)];
    match quantization {
        QuantType::Scaled(scaled) => {
            scaled.quantize(&trial.draw(&[inputs], 0.0, spread)?.to_vec1()?, &mut row);
        }
        QuantType::Blocks(kind) => {
            for block in row.chunks_mut(kind.bytes()).take(inputs / kind.weights()) {
                let drawn: Vec<f32> = trial.draw(&[block.len()], 128.0, 128.0)?.to_vec1()?;
                block.iter_mut().zip(&drawn).for_each(|(byte, &drawn)| *byte = drawn as u8);
                let largest_code = if kind.weights() == 32 { 128.0 } else { 4096.0 };
                for &at in kind.f16_offsets() {
                    let scale = f16::from_f32((drawn[at] / 128.0 - 1.0) * spread / largest_code);
                    block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
                }
            }
        }
    }
    Ok(row)
}

fn pair(trial: &mut Trial, quantization: QuantType, outputs: usize, inputs: usize) -> Result<Pair> {
    let rows = (0..outputs).map(|_| random_row(trial, quantization, inputs));
    let bytes = rows.collect::<Result<Vec<_>>>()?.concat();
    let values = quantization.dequantize(&bytes, inputs);
    let (rows, plain) = if trial.kernels.is_gpu() {
        let words = Tensor::from_bytes(&bytes, DType::U32, &[outputs, bytes.len() / outputs / 4])?;
        let values = trial.place(&Tensor::from_vec(values, (outputs, inputs))?)?;
        (Matrix::for_gpu(&trial.kernels.upload_unrounded(&words)?)?, Matrix::for_gpu(&values)?)
    } else {
        let rows = Matrix::from_rows(&bytes, outputs, bytes.len() / outputs);
        (rows, Matrix::from_rows(&values, outputs, inputs))
    };
    Ok(Pair { quantized: rows.quantized(quantization, inputs)?, plain })
}

pub fn linear(trial: &mut Trial) -> Result<()> {
    let kernels = trial.kernels;
    let types = BlockType::ALL.map(QuantType::Blocks).into_iter();
    for quantization in types.chain(SCALED.map(QuantType::Scaled)) {
        // More than one block of inputs, and as ragged an end as the type allows.
        let inputs = (531..).find(|&inputs| quantization.fits(inputs)).unwrap_or_default();
        let Pair { quantized, plain } = pair(trial, quantization, 37, inputs)?;
        let ids = [36, 0, 17];
        let looked_up = kernels.gather_packed(&quantized, &ids)?;
        trial.expect_same(&looked_up, &kernels.gather_packed(&plain, &ids)?)?;
        // Each of these takes another path, on a CPU or on a GPU.
        let paths = [
            (1, GemmKind::BatchInvariant, ComputeDtype::F32),
            (3, GemmKind::CublasLt, ComputeDtype::Bf16),
            (66, GemmKind::BatchInvariant, ComputeDtype::F32),
        ];
        for (rows, gemm_kind, compute_dtype) in paths {
            let x = trial.tensor(&[rows, inputs])?;
            let [y, expected] = [&quantized, &plain].map(|weight| {
                kernels.linear(&x, Linear { gemm_kind, compute_dtype, ..Linear::new(weight, None) })
            });
            let y = y?;
            trial.record(&y)?;
            trial.expect_same(&y, &expected?)?;
        }
    }
    Ok(())
}

/// As in a `Q4_K_M` file, the layers of one launch have different types.
pub fn joint(trial: &mut Trial) -> Result<()> {
    const WIDTH: usize = 256;
    let kernels = trial.kernels;
    let types = [BlockType::Q4_K, BlockType::Q6_K, BlockType::Q8_0].map(QuantType::Blocks);
    let shapes = [(32, WIDTH), (32, WIDTH), (WIDTH, 32)];
    let mut pairs = Vec::new();
    for (quantization, (outputs, inputs)) in types.into_iter().zip(shapes).cycle().take(9) {
        pairs.push(pair(trial, quantization, outputs, inputs)?);
    }
    let x = trial.tensor(&[35, WIDTH])?;
    let router_logits = trial.unrounded(&[35, 3])?;
    let run = |weights: Vec<&Matrix>| {
        let layer = |index: usize| Linear {
            gemm_kind: GemmKind::BatchInvariant,
            ..Linear::new(weights[index], None)
        };
        let mut results = kernels.linears(&x, &[layer(0), layer(1), layer(3)])?;
        let gate = Linear { activation: Some(Activation::Silu), ..layer(0) };
        results.push(kernels.gated_linear(&x, gate, layer(1))?);
        let experts =
            weights.chunks(3).map(|three| Expert { gate: three[0], up: three[1], down: three[2] });
        let op = FusedMoe {
            experts: &experts.collect::<Vec<_>>(),
            shard: None,
            router_logits: &router_logits,
            top_k: 2,
            renormalize: true,
            residual: &x,
            compute_dtype: ComputeDtype::F32,
        };
        results.push(kernels.moe(&x, op)?);
        Ok::<_, candle_core::Error>(results)
    };
    let expected = run(pairs.iter().map(|pair| &pair.plain).collect())?;
    for (y, expected) in
        run(pairs.iter().map(|pair| &pair.quantized).collect())?.iter().zip(&expected)
    {
        trial.record(y)?;
        trial.expect_same(y, expected)?;
    }
    Ok(())
}
