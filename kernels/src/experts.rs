//! A mixture of gated MLPs, of which each row takes the few that its router scores highest.

use candle_core::{Device, Result, Tensor, bail};
use rayon::prelude::*;

use crate::{Activation, Kernels, Linear, Matrix, Rows};

/// `down(silu(gate(x)) · up(x))`.
#[derive(Clone, Copy)]
pub struct Expert<'a> {
    pub gate: &'a Matrix,
    pub up: &'a Matrix,
    pub down: &'a Matrix,
}

/// `residual + Σ weight · expert(x)` over a row's chosen experts, added in the order of their numbers.
#[derive(Clone, Copy)]
pub struct Experts<'a> {
    pub experts: &'a [Expert<'a>],
    /// f32 `[rows, experts]`, whose softmax gives the weights. Of equal ones, the first is chosen.
    pub scores: &'a Tensor,
    pub chosen: usize,
    /// Whether the chosen weights are scaled to add up to 1.
    pub renormalises: bool,
    pub residual: &'a Tensor,
}

impl Kernels {
    pub fn experts(&self, x: &Tensor, op: Experts) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let hidden = op.experts.first().map_or(0, |expert| expert.up.outputs());
        let fits = |Expert { gate, up, down }: &Expert| {
            [gate, up, down].map(|own| [own.outputs(), own.inputs()])
                == [[hidden, width], [hidden, width], [width, hidden]]
        };
        let covers = op.scores.dims() == [rows, op.experts.len()] && op.residual.dims() == x.dims();
        if !op.experts.iter().all(fits) || !covers || !(1..=op.experts.len()).contains(&op.chosen) {
            bail!("a mixture of experts does not fit its {rows}×{width} input");
        }
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda(gpu) => crate::cuda::experts::run(gpu, x, op),
            Self::Fast(_) => self.grouped(x, op),
            Self::Reference => self.dense(x, op),
        }
    }

    fn expert(&self, x: &Tensor, Expert { gate, up, down }: &Expert) -> Result<Tensor> {
        let up = self.linear(x, Linear::new(up, None))?;
        let gated = Linear {
            activation: Some(Activation::Silu),
            gate: Some(Rows::each(&up)),
            ..Linear::new(gate, None)
        };
        self.linear(&self.linear(x, gated)?, Linear::new(down, None))
    }

    /// Each expert takes its own rows in one product.
    fn grouped(&self, x: &Tensor, op: Experts) -> Result<Tensor> {
        let mut groups = vec![(Vec::new(), Vec::new()); op.experts.len()];
        for (row, scores) in (0..).zip(op.scores.to_vec2::<f32>()?) {
            let mut order: Vec<usize> = (0..scores.len()).collect();
            order.sort_by(|&one, &other| scores[other].total_cmp(&scores[one]));
            let weight = |&expert: &usize| libm::expf(scores[expert] - scores[order[0]]);
            let total: f32 = order[..if op.renormalises { op.chosen } else { order.len() }]
                .iter()
                .map(weight)
                .sum();
            for expert in &order[..op.chosen] {
                groups[*expert].0.push(row);
                groups[*expert].1.push(weight(expert) / total);
            }
        }
        let used = groups.par_iter().zip(op.experts).filter(|((rows, _), _)| !rows.is_empty());
        let outputs = used.map(|(group, expert)| {
            Ok((group, self.expert(&self.gather(x, &group.0)?, expert)?.to_vec2::<f32>()?))
        });
        let (width, mut sums) = (x.dim(1)?, vec![0.0; x.elem_count()]);
        for ((rows, weights), output) in outputs.collect::<Result<Vec<_>>>()? {
            for ((&row, weight), values) in rows.iter().zip(weights).zip(output) {
                sums[row as usize * width..]
                    .iter_mut()
                    .zip(values)
                    .for_each(|(sum, value)| *sum += weight * value);
            }
        }
        Tensor::from_vec(sums, x.shape(), &Device::Cpu)? + op.residual
    }

    /// Every expert takes every row, and most are weighted by zero.
    fn dense(&self, x: &Tensor, op: Experts) -> Result<Tensor> {
        let scores = op.scores.contiguous()?;
        let all = scores.broadcast_sub(&scores.max_keepdim(1)?)?.exp()?;
        let best = scores.arg_sort_last_dim(false)?.narrow(1, 0, op.chosen)?.contiguous()?;
        let kept = all.zeros_like()?.scatter_add(&best, &all.gather(&best, 1)?, 1)?;
        let weights =
            kept.broadcast_div(&if op.renormalises { &kept } else { &all }.sum_keepdim(1)?)?;
        op.experts.iter().enumerate().try_fold(op.residual.clone(), |sum, (number, expert)| {
            sum + self.expert(x, expert)?.broadcast_mul(&weights.narrow(1, number, 1)?)?
        })
    }
}
