//! Dividing a model among ranks.

use std::sync::Arc;

use crate::error::{Result, failed, require};
use crate::layers;
use crate::parallel::{ParallelConfig, Topology};
use crate::pipelines::{EXPERTS, Model};
use crate::weights::{LANGUAGE_MODEL, Plan};

/// Text encoders and the VAE are whole, on rank 0.
pub fn is_sharded(component: &str) -> bool {
    EXPERTS.contains(&component) || component == LANGUAGE_MODEL
}

/// Leaves a new model and its plan with this rank's shard, or says why it cannot be divided so.
pub fn shard(model: &mut Model, plan: &mut Plan, parallel: &ParallelConfig) -> Result<()> {
    let ParallelConfig { topology, rank, .. } = *parallel;
    let Topology { tp_size, sp_size, cfg_size, .. } = topology;
    if topology.world_size() == 1 {
        return Ok(());
    }
    let is_video = model.pipeline().is_ok_and(|pipeline| pipeline.defaults.fps.is_some());
    require!(sp_size == 1 || is_video, "sp_size applies only to a video model");
    let num_heads = match model {
        Model::Diffusion(pipeline) => pipeline.num_heads,
        Model::Language(language) => {
            require!(cfg_size == 1, "cfg_parallel applies only to a diffusion model");
            let language =
                Arc::get_mut(language).ok_or_else(|| failed!("a new model is shared"))?;
            let whole = language.page_shape;
            let kv_heads = whole.kv_heads;
            require!(
                kv_heads.is_multiple_of(tp_size) || tp_size.is_multiple_of(kv_heads),
                "tp_size {tp_size} neither divides the model's {kv_heads} key heads nor is a multiple of them"
            );
            language.page_shape = layers::shard_kv_cache(whole, topology, rank);
            whole.heads
        }
    };
    let times_sp = if sp_size > 1 { format!(" × sp_size {sp_size}") } else { String::new() };
    require!(
        num_heads.is_multiple_of(tp_size * sp_size),
        "tp_size {tp_size}{times_sp} does not divide the model's {num_heads} attention heads"
    );
    layers::shard_parameters(plan, is_sharded, topology, rank)
}
