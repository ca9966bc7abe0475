//! Checks that an engine of two ranks gives the results of one.

use std::time::Duration;

use rollflow_kernels::{Kernels, Peers, Tensor};
use serde_json::json;

use super::distance::{BF16_LIMIT, Distance};
use super::model::{replays_exactly, same_tensors};
use super::{OnRow, Reporter, Row, built_in, start_engine};
use crate::engine::Engine;
use crate::error::{Computed, Result};
use crate::options::EngineOptions;
use crate::parallel::Topology;
use crate::progress::Report;
use crate::request::RawRequest;
use crate::runner::Hardware;

const SINGLE: Topology = Topology::SINGLE;
const EXPERT_PARALLEL: Topology = Topology { tp_size: 2, ep_size: 2, ..SINGLE };

const LAYOUTS: [(&str, &str, Topology); 6] = [
    ("demo", "tp_size 2, against one rank", Topology { tp_size: 2, ..SINGLE }),
    ("demo", "cfg_parallel, against one rank", Topology { cfg_size: 2, ..SINGLE }),
    ("random TI2V", "sp_size 2, against one rank", Topology { sp_size: 2, ..SINGLE }),
    ("random MoE", "tp_size 2, against one rank", Topology { tp_size: 2, ..SINGLE }),
    ("random MoE", "tp_size 2 with ep_size 2, against one rank", EXPERT_PARALLEL),
    ("random MoE", "pp_size 2, against one rank", Topology { pp_size: 2, ..SINGLE }),
];

/// Runs on a CPU, or with a second GPU. With one GPU, only NCCL's send to itself is checked.
pub fn run(options: &EngineOptions, report: Report, on_row: OnRow) -> Result<()> {
    if let Some(kernels) = Some(Hardware::open(options)?.kernels).filter(Kernels::is_gpu) {
        let has_second_gpu = options.device.ordinal() + 2 <= Kernels::gpu_count().unwrap_or(0);
        if !has_second_gpu && Peers::check_installed().is_err() {
            return Ok(());
        }
        Reporter { subject: "NCCL", on_row }
            .exact("a strided view, sent to the same GPU", echoes(&kernels).computed());
        if !has_second_gpu || Peers::check_installed().is_err() {
            return Ok(());
        }
    }
    for (subject, check, topology) in LAYOUTS {
        let load = |topology| {
            let parallel = options.parallel.with_topology(topology);
            let options =
                EngineOptions { parallel, max_total_tokens: Some(1024), ..options.clone() };
            start_engine(built_in(subject, report)?, &options, &options.selection(true, false))
        };
        Reporter { subject, on_row }.row(check, compare(topology, &load));
    }
    Ok(())
}

fn echoes(kernels: &Kernels) -> candle_core::Result<bool> {
    let timeout = Duration::from_secs(120);
    let peers = Peers::join(kernels, &Peers::unique_id()?, [0, 1], timeout, Box::new(|| None))?;
    let values = Tensor::vector((0..35u8).map(f32::from))?.reshape((5, 7))?;
    let sent = peers.packed(&kernels.upload(&values)?.narrow(1, 1, 3)?)?;
    let received = peers.empty(sent.dims(), sent.dtype())?;
    peers.exchange(&[(0, sent)], &[(0, received.clone())])?;
    let echo = kernels.download(&received)?.wait()?;
    Ok(echo.to_vec2::<f32>()? == values.narrow(1, 1, 3)?.to_vec2::<f32>()?)
}

/// cuBLASLt may round a sharded GEMM differently, so on a GPU the sharded engine must match only its
/// own replay exactly.
fn compare(topology: Topology, load: &dyn Fn(Topology) -> Result<Engine>) -> Result<Row> {
    let single = load(SINGLE)?;
    let fields = match single.model().pipeline() {
        Ok(pipeline) => json!({
            "prompts": ["a red circle"], "samples_per_prompt": 2, "seed": 0, "steps": 2, "cfg_scale": 3,
            "width": 3 * pipeline.geometry.size_multiple, "height": 3 * pipeline.geometry.size_multiple,
            "frames": 1, "sde": {"steps": [0]}, "outputs": [],
        }),
        Err(_) => json!({
            "input_ids": [[3, 1, 4], Vec::from_iter(0..70)], "samples_per_prompt": 2, "seed": 0,
            "max_new_tokens": 3, "ignore_eos": true,
        }),
    };
    let request = RawRequest::from_json(&fields.to_string())?;
    let expected = single.rollout(&request)?;
    drop(single);

    let mut sharded = load(topology)?;
    let ours = sharded.rollout(&request)?;
    sharded.sleep().and_then(|()| sharded.wake())?;
    let replays = replays_exactly(&sharded, &ours)?;
    if !sharded.is_on_gpu() || topology.tp_size * topology.sp_size == 1 {
        return Ok(Row::exact(replays && same_tensors(&ours, &expected)));
    }
    let gap = match sharded.model().pipeline() {
        Ok(_) => Distance::between_steps(&ours, &expected),
        Err(_) => Distance::between(
            &sharded.replay(&expected)?.log_probs().to_f32(),
            &expected.tensors["log_probs"].to_f32(),
        ),
    };
    Ok(Row::exact(replays).near(gap, BF16_LIMIT))
}
