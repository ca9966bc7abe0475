use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Expert, Experts, Sharing};

use super::{ForwardContext, Linear};
use crate::parallel::Axis;
use crate::weights::{MatrixId, Scope};

/// A router and its experts, which are gated MLPs. Only the router takes an adapter.
pub struct Mixture {
    router: Linear,
    /// Each one's gate, up and down.
    experts: Vec<[MatrixId; 3]>,
    chosen: usize,
    renormalises: bool,
}

impl Mixture {
    pub fn new(
        scope: &Scope,
        [width, hidden]: [usize; 2],
        count: usize,
        chosen: usize,
        renormalises: bool,
    ) -> Self {
        let parts = [
            ("gate_proj", [hidden, width]),
            ("up_proj", [hidden, width]),
            ("down_proj", [width, hidden]),
        ];
        let expert = |number| {
            parts.map(|(name, shape)| {
                scope.at("experts").at(number).at(name).filter("weight", &shape)
            })
        };
        Self {
            router: Linear::without_bias(scope.at("gate"), width, count),
            experts: (0..count).map(expert).collect(),
            chosen,
            renormalises,
        }
    }

    pub fn added_to(&self, ctx: ForwardContext, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let bind = |ids: &[MatrixId; 3]| {
            let [gate, up, down] = ids.map(|id| ctx.weights.matrix(id));
            Expert { gate, up, down }
        };
        let (count, kernels) = (self.experts.len(), ctx.kernels);
        let held = ctx.group(Axis::Expert).map_or(0..count, |group| group.rank.shard(count));
        let gather = |along, axis| {
            move |x: &Tensor| {
                ctx.group(along).map_or(Ok(x.clone()), |own| own.all_gather(kernels, x, axis))
            }
        };
        let (widen, lengthen) = (&gather(Axis::ExpertTensor, 1), &gather(Axis::Expert, 0));
        let op = Experts {
            sharing: ctx.group(Axis::Tensor).map(|_| Sharing {
                first: held.start,
                widen,
                lengthen,
            }),
            experts: &self.experts[held].iter().map(bind).collect::<Vec<_>>(),
            scores: &self.router.unrounded(ctx, x)?,
            chosen: self.chosen,
            renormalises: self.renormalises,
            residual,
        };
        kernels.experts(x, op)
    }
}
