//! How much memory a request takes, and how much of it runs at once. None of this changes a result.

use super::recorder;
use crate::error::Result;
use crate::memory::{self, DeviceBudget, Limits};
use crate::pipelines::{MemoryCost, Pipeline};
use crate::request::{CfgBranch, DiffusionParams, is_image};

/// The activations of one forward pass on a CPU. Real models reach full speed well below it.
const BATCH_BYTES: f64 = (128 << 20) as f64;

/// Under a small budget a batch shrinks to a quarter of it, but not below this.
const MIN_BATCH_BYTES: f64 = (16 << 20) as f64;

/// A GPU's batch goes through in passes, and takes no memory beyond one of them.
const GPU_BATCH_SIZE: usize = 64;

/// The activations of one pass on a GPU. A sample that needs more fills the GPU by itself.
const PASS_BYTES: f64 = (2u64 << 30) as f64;

/// The latents that one request has in flight. A larger request goes through in micro-batches.
const MICRO_BATCH_BYTES: f64 = (1 << 30) as f64;

const ADVICE: &str = "ask for fewer samples, a smaller size or fewer kept positions";
const GPU_ADVICE: &str = "ask for fewer samples or a smaller size, or offload the text encoders";

#[derive(Clone, Copy, Default)]
pub struct MemoryPlan {
    /// What the request holds from its start until its reply is sent. The batch is shared by all
    /// requests, and is not counted.
    pub bytes: f64,
    /// How many of its evaluations fill a batch.
    pub batch_size: usize,
    /// The most evaluations that a GPU takes in one pass.
    pub pass_size: usize,
    pub micro_batch_samples: usize,
    pub micro_batch_prompts: usize,
    /// The activations of one evaluation, which also stand for its work.
    pub forward_bytes: f64,
}

/// What a request takes, however it is batched.
pub struct MemoryEstimate {
    cost: MemoryCost,
    /// The VAE's activations, if it runs.
    vae_bytes: f64,
    /// How many of its evaluations fill the batch that all requests share.
    pub batch_size: usize,
    /// Activations beyond that batch, which count as this request's.
    oversize_bytes: f64,
    /// The result, with those activations or the reply's encoding, whichever is more.
    held_bytes: f64,
}

impl MemoryEstimate {
    /// Refuses a request that the limits could never hold.
    pub fn new(
        params: &DiffusionParams,
        pipeline: &Pipeline,
        limits: Limits,
        is_gpu: bool,
    ) -> Result<Self> {
        let DiffusionParams { fields, shapes, conditioning, reply_cost: reply, .. } = params;
        let references = Vec::from_iter(conditioning.images.iter().map(|image| image.tokens));
        let text_tokens = computed_text_tokens(params, pipeline);
        let mut cost = pipeline.cost(&shapes.latent, text_tokens, &references, is_gpu);
        if let Some(teacache) = &params.teacache {
            // The last input, the blocks' output, and the residuals.
            let copies = (3 + teacache.order) * fields.cfg_branches().len();
            cost.latent += cost.hidden_states * copies as f64;
        }
        if params.schedule.steps_to_run.is_empty() {
            cost.forward = cost.latent;
        }
        let runs_vae = params.outputs.pixels || !conditioning.images.is_empty();
        let vae_bytes = if runs_vae { cost.vae } else { 0.0 };
        let result = result_bytes(params, pipeline);
        memory::within_limit("bytes to return", result, "max_reply_bytes", limits.reply_bytes)?;
        let batch_bytes = (limits.budget_bytes / 4.0).clamp(MIN_BATCH_BYTES, BATCH_BYTES);
        let oversize_bytes =
            if is_gpu { 0.0 } else { (vae_bytes.max(cost.forward) - batch_bytes).max(0.0) };
        let copies = reply.copies + reply.sample_copies / shapes.num_samples as f64;
        let encoding = reply.fixed_bytes + result * copies;
        let held_bytes = result + fields.echo_bytes() + encoding.max(oversize_bytes);
        let has_prefix_cache = pipeline.footprint.caches_references && !is_gpu;
        let prefixes = if has_prefix_cache { fields.cfg_branches().len() } else { 0 };
        let least = (held_bytes + cost.latent + cost.prompt * prefixes as f64).ceil();
        memory::within_limit("bytes to hold", least, "memory_budget_bytes", limits.budget_bytes)?;
        let on_cpu = ((batch_bytes / cost.forward) as usize).max(1);
        let batch_size = if is_gpu { GPU_BATCH_SIZE } else { on_cpu };
        Ok(Self { cost, vae_bytes, batch_size, oversize_bytes, held_bytes })
    }
}

impl MemoryPlan {
    /// Refuses a request that cannot fit.
    pub fn new(
        params: &DiffusionParams,
        pipeline: &Pipeline,
        budget: DeviceBudget,
    ) -> Result<Self> {
        let is_gpu = budget.kernels.is_gpu();
        let budget_bytes = budget.limits.budget_bytes;
        let MemoryEstimate { cost, vae_bytes, batch_size, oversize_bytes, held_bytes } =
            MemoryEstimate::new(params, pipeline, budget.limits, is_gpu)?;

        let samples = ((budget_bytes - held_bytes).min(MICRO_BATCH_BYTES) / cost.latent) as usize;
        let samples = samples.clamp(1, params.shapes.num_samples);
        // Enough prompts to fill a batch even while each prompt's samples are still identical.
        let branches = params.fields.cfg_branches().len();
        let prompt_bytes = (budget_bytes / 8.0).clamp(MIN_BATCH_BYTES, MICRO_BATCH_BYTES);
        let prompts = batch_size.min((prompt_bytes / cost.prompt) as usize).div_ceil(branches);
        let prompts = prompts.clamp(1, params.shapes.num_prompts.min(samples));

        let in_flight = cost.latent * samples as f64 + cost.prompt * (prompts * branches) as f64;
        let working = |evaluations: usize| {
            let count = evaluations as f64;
            in_flight + cost.graph * count + vae_bytes.max(cost.forward * count)
        };
        let mut pass_size = 1;
        if is_gpu {
            memory::require(held_bytes - budget.reclaimable, "the request", ADVICE)?;
            budget.require_on_gpu(working(1), "the request", GPU_ADVICE)?;
            // Graphs keep their activations in a pool of their own. One sample can do with the two
            // pools taking turns, but a larger pass is only faster if both fit.
            let with_graphs =
                |evaluations| working(evaluations) + cost.forward * evaluations as f64;
            let wanted = ((PASS_BYTES / cost.forward) as usize).clamp(1, batch_size);
            let free = budget.spare_on_gpu(with_graphs(wanted))?.unwrap_or(0) as f64;
            pass_size = (1..=wanted).rfind(|&size| with_graphs(size) <= free).unwrap_or(1);
        } else {
            let needed = held_bytes - oversize_bytes + working(batch_size);
            memory::require(needed - budget.reclaimable, "the request", ADVICE)?;
        }
        Ok(Self {
            bytes: (held_bytes + in_flight).min(budget_bytes),
            batch_size,
            pass_size,
            micro_batch_samples: samples,
            micro_batch_prompts: prompts,
            forward_bytes: cost.forward,
        })
    }
}

/// A cached prefix takes a megabyte a token and holds no padding, so it is judged by its text, which
/// has at most a token for each byte.
fn computed_text_tokens(params: &DiffusionParams, pipeline: &Pipeline) -> usize {
    let DiffusionParams { fields, tensors, conditioning, .. } = params;
    let is_encoded = CfgBranch::BOTH.iter().any(|branch| branch.is_given(tensors));
    if is_encoded || !pipeline.footprint.caches_references {
        return conditioning.text_tokens;
    }
    let longest = fields.texts().map(str::len).max().unwrap_or(0);
    conditioning.text_tokens - conditioning.max_sequence_length.saturating_sub(longest)
}

fn result_bytes(params: &DiffusionParams, pipeline: &Pipeline) -> f64 {
    let DiffusionParams { fields, tensors, shapes, conditioning, .. } = params;
    let recorded = recorder::layout(params).into_iter().map(|spec| {
        spec.element.size() as f64 * spec.shape.iter().map(|&axis| axis as f64).product::<f64>()
    });
    let images = tensors.iter().filter(|(name, _)| is_image(name));
    let mut bytes = recorded.chain(images.map(|(_, array)| array.bytes().len() as f64)).sum();

    let repeats_prompt = params.reply_cost.repeats_prompt;
    let copies = if repeats_prompt { shapes.num_samples } else { shapes.num_prompts };
    if params.outputs.conditions || CfgBranch::Positive.is_given(tensors) {
        let values = pipeline.conditions.iter().map(|(_, axes)| {
            axes.iter().map(|axis| axis.unwrap_or(conditioning.text_tokens) as f64).product::<f64>()
        });
        bytes += 4.0 * values.sum::<f64>() * (fields.cfg_branches().len() * copies) as f64;
    }
    if pipeline.defaults.image.is_condition() {
        let token_values = pipeline.geometry.channels * pipeline.geometry.patch_size.pow(2);
        let fixed: Option<usize> =
            pipeline.image_latent_shape(&shapes.latent).into_iter().product();
        let values = conditioning.images.iter().map(|x| fixed.unwrap_or(x.tokens * token_values));
        bytes += 4.0 * values.sum::<usize>() as f64 * copies as f64;
    }
    if repeats_prompt {
        bytes += (fields.texts().map(str::len).sum::<usize>() * copies) as f64;
    }
    bytes
}
