//! Launches `experts.cu`, and between its kernels the experts' grouped products.

use candle_core::{DType, Result, Tensor, bail};

use super::Gpu;
use super::launch::{Kernel, RawRows, covering, int};
use super::memory::Address;
use super::product::{Operands, whole};
use crate::{Activation, Expert, Experts, Matrix};

/// The routing kernel keeps two words for each, and four sums' room has space for this many.
const MOST_EXPERTS: usize = 1024;

#[repr(C)]
struct Arguments {
    scores: Address,
    choices: Address,
    weights: Address,
    counts: Address,
    lists: Address,
    results: RawRows,
    residual: RawRows,
    output: RawRows,
    rows: i32,
    experts: i32,
    chosen: i32,
    width: i32,
    renormalises: i32,
}

pub(crate) fn run<'a>(gpu: &Gpu, x: &Tensor, op: Experts<'a>) -> Result<Tensor> {
    let ((rows, width), experts) = (x.dims2()?, op.experts.len());
    if experts > MOST_EXPERTS {
        bail!("a GPU routes among at most {MOST_EXPERTS} experts");
    }
    let (picks, hidden) = (rows * op.chosen, op.experts[0].up.outputs());
    let words = |count| gpu.empty(&[count], DType::U32);
    let (choices, weights, counts, lists) =
        (words(rows * experts)?, words(picks)?, words(experts)?, words(experts * rows)?);
    let matrix = |rows, width| gpu.empty(&[rows, width], DType::BF16);
    let (ups, results, output) =
        (matrix(picks, hidden)?, matrix(picks, width)?, matrix(rows, width)?);
    let arguments = Arguments {
        scores: gpu.dense(op.scores, DType::F32)?,
        choices: gpu.address(&choices)?,
        weights: gpu.address(&weights)?,
        counts: gpu.address(&counts)?,
        lists: gpu.address(&lists)?,
        results: gpu.rows(&results)?,
        residual: gpu.rows(op.residual)?,
        output: gpu.rows(&output)?,
        rows: int(rows)?,
        experts: int(experts)?,
        chosen: int(op.chosen)?,
        width: int(width)?,
        renormalises: op.renormalises.into(),
    };
    let grouped = |x: &Tensor,
                   copies,
                   output: &Tensor,
                   gate: Option<RawRows>,
                   weight: fn(&Expert<'a>) -> &'a Matrix| {
        let x = whole(gpu, x)?;
        let operands = Operands {
            output: gpu.rows(output)?,
            gate: gate.unwrap_or_default(),
            counts: arguments.counts,
            lists: arguments.lists,
            rows: arguments.rows,
            copies,
            ..Operands::new(gpu, &x, gate.map(|_| Activation::Silu))?
        };
        // SAFETY: the lists hold choices, for which the output and the gate each have a row.
        unsafe {
            operands.queue(
                gpu,
                &op.experts.iter().map(weight).collect::<Vec<_>>(),
                picks.div_ceil(experts),
            )
        }
    };
    // SAFETY: the struct mirrors the kernels', and `Kernels::experts` checked every shape.
    let launch = |kernel, grid| unsafe { gpu.launch(kernel, grid, &arguments) };
    launch(Kernel::summing("route_rows", 4), [rows, 1, 1])?;
    launch(Kernel::summing("list_choices", 1), [experts, 1, 1])?;
    grouped(x, arguments.chosen, &ups, None, |expert| expert.up)?;
    grouped(x, arguments.chosen, &ups, Some(gpu.rows(&ups)?), |expert| expert.gate)?;
    grouped(&ups, 1, &results, None, |expert| expert.down)?;
    launch(Kernel::plain("add_experts"), covering(rows * width.div_ceil(8)))?;
    Ok(output)
}
