//! How much memory a request takes, and how many of its evaluations run together.

use rollflow_kernels::MAX_LANES;

use super::recipe::Recipe;
use super::recorder;
use crate::error::Result;
use crate::memory::{self, DeviceBudget, Limits};
use crate::pipelines::{MemoryCost, Pipeline};
use crate::rollout::Arrays;
use crate::rollout::request::{Output, Side, is_picture};

/// The activations of one forward pass on a CPU. Real models reach full speed well below it.
const BATCH_BYTES: f64 = (128 << 20) as f64;

/// Under a small budget a batch shrinks to a quarter of it, but not below this.
const MIN_BATCH_BYTES: f64 = (16 << 20) as f64;

/// A GPU's batch only has to keep its lanes fed, and takes no memory beyond theirs.
const GPU_BATCH: usize = 64;

/// The activations of all of a GPU's lanes. A sample that needs more fills the GPU by itself.
const LANES_BYTES: f64 = (1 << 30) as f64;

const ADVICE: &str = "ask for fewer samples, a smaller size or fewer kept positions";
const GPU_ADVICE: &str = "ask for fewer samples or a smaller size, or offload the text encoders";

/// The latents that one request has in flight. A larger group goes through in parts.
const WAVE_BYTES: f64 = (1 << 30) as f64;

/// None of this changes a result.
#[derive(Clone, Copy, Default)]
pub struct Batching {
    /// Evaluations that are handed to the kernels together.
    pub size: usize,
    /// Of those, how many a GPU works on at once.
    pub lanes: usize,
    /// Samples that are denoised together.
    pub rows: usize,
    /// Prompts that those may have between them.
    pub cohorts: usize,
    /// What all those and the result hold.
    pub bytes: f64,
    /// The activations of one evaluation, which also stand for its work.
    pub evaluation_bytes: f64,
}

/// The memory that a route takes to encode its reply, in copies of the result.
#[derive(Clone, Copy, Default)]
pub struct ReplyCost {
    pub copies: f64,
    /// Of the one sample that is being encoded.
    pub sample_copies: f64,
    pub fixed_bytes: f64,
}

/// What a request takes, however it is batched.
pub struct Estimate {
    cost: MemoryCost,
    /// The VAE's activations, if it runs.
    decode: f64,
    /// Of the batch that all requests share.
    batch_bytes: f64,
    /// Activations beyond that batch, which are this request's own.
    oversize: f64,
    /// The result and its echo, with those activations or the reply's encoding, whichever is more.
    result: f64,
}

impl Estimate {
    /// Refuses a request that the limits could never hold.
    pub fn new(
        recipe: &Recipe,
        pipeline: &Pipeline,
        limits: Limits,
        is_on_gpu: bool,
        tensors: &Arrays,
        reply: ReplyCost,
    ) -> Result<Self> {
        let mut cost = pipeline.cost(
            &recipe.latent_shape,
            recipe.text_tokens,
            recipe.picture_tokens,
            is_on_gpu,
        );
        cost.latent +=
            recipe.request.teacache.map_or(0.0, |_| cost.teacache * recipe.sides().len() as f64);
        let decode = if recipe.request.wants(Output::Pixels) || recipe.pictures > 0 {
            cost.vae
        } else {
            0.0
        };
        let result = result_bytes(recipe, pipeline, tensors);
        memory::within_limit("bytes to return", result, "max_reply_bytes", limits.reply_bytes)?;
        let batch_bytes = (limits.budget_bytes / 4.0).clamp(MIN_BATCH_BYTES, BATCH_BYTES);
        let oversize =
            if is_on_gpu { 0.0 } else { (decode.max(cost.forward) - batch_bytes).max(0.0) };
        let encoding =
            reply.fixed_bytes + result * (reply.copies + reply.sample_copies / recipe.rows as f64);
        let result = result + recipe.request.echo_bytes() + encoding.max(oversize);
        let least = (result + cost.latent).ceil();
        memory::within_limit("bytes to hold", least, "memory_budget_bytes", limits.budget_bytes)?;
        Ok(Self { cost, decode, batch_bytes, oversize, result })
    }
}

/// Refuses a request that cannot fit.
pub fn plan(
    recipe: &Recipe,
    pipeline: &Pipeline,
    room: DeviceBudget,
    tensors: &Arrays,
    reply: ReplyCost,
) -> Result<Batching> {
    let limits = room.limits;
    let Estimate { cost, decode, batch_bytes, oversize, result } =
        Estimate::new(recipe, pipeline, limits, room.kernels.is_gpu(), tensors, reply)?;
    let sides = recipe.sides().len();
    let fitting = |bytes: f64| ((bytes / cost.forward) as usize).max(1);
    let rows = ((limits.budget_bytes - result).min(WAVE_BYTES) / cost.latent) as usize;
    let rows = rows.clamp(1, recipe.rows);
    let size = if room.kernels.is_gpu() { GPU_BATCH } else { fitting(batch_bytes) };
    // Enough to fill a batch even while all siblings still share their evaluations.
    let cohorts = size
        .min(
            ((limits.budget_bytes / 8.0).clamp(MIN_BATCH_BYTES, WAVE_BYTES) / cost.prompt) as usize,
        )
        .div_ceil(sides)
        .clamp(1, recipe.groups().min(rows));
    let in_flight = cost.latent * rows as f64 + cost.prompt * (cohorts * sides) as f64;
    let bytes = (result + in_flight).min(limits.budget_bytes);
    let evaluation_bytes = cost.forward;
    let working = |evaluations: usize| in_flight + decode.max(cost.forward * evaluations as f64);
    if room.kernels.is_gpu() {
        memory::require(result - room.reclaimable, "the request", ADVICE)?;
        room.require_on_gpu(working(1), "the request", GPU_ADVICE)?;
        let wanted = fitting(LANES_BYTES).min(MAX_LANES);
        let spare = room.free_on_gpu(working(wanted))?.unwrap_or(0) as f64;
        let lanes = wanted.min(fitting(spare - in_flight));
        Ok(Batching { size, lanes, rows, cohorts, bytes, evaluation_bytes })
    } else {
        memory::require(
            result - oversize + working(size) - room.reclaimable,
            "the request",
            ADVICE,
        )?;
        Ok(Batching { size, lanes: 1, rows, cohorts, bytes, evaluation_bytes })
    }
}

fn elements(shape: &[usize]) -> f64 {
    shape.iter().map(|&axis| axis as f64).product()
}

fn result_bytes(recipe: &Recipe, pipeline: &Pipeline, tensors: &Arrays) -> f64 {
    let recorded = recorder::layout(recipe);
    let recorded =
        recorded.iter().map(|(_, element, shape)| element.size() as f64 * elements(shape));
    let prompt = pipeline.conditions.iter().map(|(_, axes)| {
        axes.iter().map(|axis| axis.unwrap_or(recipe.text_tokens) as f64).product::<f64>()
    });
    let keeps_conditions =
        recipe.request.wants(Output::Conditions) || Side::Positive.is_given(tensors);
    let copies = if recipe.repeats_prompt { recipe.rows } else { recipe.groups() };
    let prompts = if keeps_conditions { recipe.sides().len() * copies } else { 0 };
    let repeated =
        if recipe.repeats_prompt { recipe.request.texts().map(str::len).sum() } else { 0 };
    let pictures = tensors
        .iter()
        .filter(|(name, _)| is_picture(name))
        .map(|(_, own)| own.bytes().len() as f64);
    recorded.chain(pictures).sum::<f64>()
        + 4.0 * prompt.sum::<f64>() * prompts as f64
        + (repeated * copies) as f64
}
