//! Single operations at SD3.5-medium's sizes. `bench/peer.py` times the same ones in PyTorch.

use candle_core::{DType, Result, Tensor};
use candle_nn::ops;
use half::bf16;
use rollflow_kernels::{
    Activation, Attention, Conv3x3, Isa, Kernels, Linear, Matrix, Modulation, Norm, NormKind, Rows,
    Span, Stream,
};
use serde_json::{Value, json};

use crate::{quickest, random};

const RUNS: usize = 7;
const TOKENS: usize = 1024;
const HEADS: usize = 24;
const WIDTH: usize = 1536;
const HIDDEN: usize = 4 * WIDTH;
const CHANNELS: usize = 256;
const SIDE: usize = 128;

fn packed(outputs: usize, inputs: usize) -> Result<Matrix> {
    let values = random(&[outputs * inputs])?.to_dtype(DType::BF16)?.to_vec1::<bf16>()?;
    Ok(Matrix::from_rows(&values, outputs, inputs))
}

pub fn ours() -> Result<Value> {
    let kernels = Kernels::Fast(Isa::best());
    let (x, one) = (random(&[TOKENS, WIDTH])?, random(&[1, WIDTH])?);
    let (weight, bias) = (packed(HIDDEN, WIDTH)?, random(&[HIDDEN])?);
    let linear = Linear::new(&weight, Some(&bias));
    let with_gelu = Linear { activation: Some(Activation::GeluTanh), ..linear };
    let stream = Stream { query: Some(&x), key: &x, value: &x, spans: &[Span::from(0..TOKENS)] };
    let shared = Rows::indexed(&one, &[0; TOKENS]);
    let modulation = Some(Modulation { shift: shared, scale: shared });
    let norm = Norm { kind: NormKind::Layer, eps: 1e-6, weight: None, bias: None, modulation };
    let picture = random(&[SIDE, SIDE, CHANNELS])?;
    let (filter, filter_bias) = (packed(CHANNELS, 9 * CHANNELS)?, random(&[CHANNELS])?);
    let conv = Conv3x3 {
        weight: &filter,
        bias: &filter_bias,
        norm: None,
        upsample: false,
        residual: None,
    };
    // Inside the pool, as the engine runs them.
    rayon::scope(|_| {
        Ok(json!({
            "linear": quickest(RUNS, || kernels.linear(&x, linear))?,
            "linear_gelu": quickest(RUNS, || kernels.linear(&x, with_gelu))?,
            "one_row": quickest(RUNS, || kernels.linear(&one, linear))?,
            "attention": quickest(RUNS, || kernels.attention(&[stream], Attention::new(HEADS, WIDTH / HEADS)))?,
            "norm": quickest(RUNS, || kernels.norm(&x, norm))?,
            "conv": quickest(RUNS, || kernels.conv3x3(&picture, conv))?,
        }))
    })
}

pub fn stock() -> Result<Value> {
    let (x, one) = (random(&[TOKENS, WIDTH])?, random(&[1, WIDTH])?);
    let (weight, bias) = (random(&[HIDDEN, WIDTH])?, random(&[HIDDEN])?);
    let linear = |x: &Tensor| x.matmul(&weight.t()?)?.broadcast_add(&bias);
    let heads = random(&[HEADS, TOKENS, WIDTH / HEADS])?;
    let attention =
        || ops::softmax_last_dim(&(&heads * 0.125)?.matmul(&heads.t()?)?)?.matmul(&heads);
    let vector = random(&[WIDTH])?;
    let picture = random(&[1, CHANNELS, SIDE, SIDE])?;
    let (filter, filter_bias) = (random(&[CHANNELS, CHANNELS, 3, 3])?, random(&[CHANNELS, 1, 1])?);
    Ok(json!({
        "linear": quickest(RUNS, || linear(&x))?,
        "linear_gelu": quickest(RUNS, || linear(&x)?.gelu())?,
        "one_row": quickest(RUNS, || linear(&one))?,
        "attention": quickest(RUNS, attention)?,
        "norm": quickest(RUNS, || ops::layer_norm(&x, &(&vector + 1.0)?, &vector, 1e-6))?,
        "conv": quickest(RUNS, || picture.conv2d(&filter, 1, 1, 1, 1)?.broadcast_add(&filter_bias))?,
    }))
}
