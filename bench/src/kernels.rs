//! Single operations, by the names that `rollflow_kernels::check::rates` gives them.

use candle_core::{Result, Tensor};
use candle_nn::ops;
use rollflow_kernels::{Isa, Kernels, check};
use serde_json::{Value, json};

use crate::{quickest, random};

const RUNS: usize = 7;
const TOKENS: usize = 1024;
const HEADS: usize = 24;
const WIDTH: usize = 1536;
const HIDDEN: usize = 4 * WIDTH;
const CHANNELS: usize = 256;
const SIDE: usize = 128;

pub fn ours() -> Result<Value> {
    // Inside the pool, as the engine runs them.
    let rates = rayon::scope(|_| check::rates(&Kernels::Fast(Isa::best())))?.into_iter();
    Ok(rates
        .map(|rate| (rate.name, json!({"seconds": rate.seconds, "flops": rate.flops})))
        .collect())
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
        "linear, 1024×1536×6144": quickest(RUNS, || linear(&x))?,
        "the same with GELU": quickest(RUNS, || linear(&x)?.gelu())?,
        "linear, one row": quickest(RUNS, || linear(&one))?,
        "attention, 24 heads × 1024 × 64": quickest(RUNS, attention)?,
        "norm with modulation, 1024×1536": quickest(RUNS, || ops::layer_norm(&x, &(&vector + 1.0)?, &vector, 1e-6))?,
        "3×3 convolution, 256 channels, 128²": quickest(RUNS, || picture.conv2d(&filter, 1, 1, 1, 1)?.broadcast_add(&filter_bias))?,
    }))
}
