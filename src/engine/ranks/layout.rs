//! Which layouts a model can take.

use std::sync::Arc;

use crate::error::{Result, failed, require};
use crate::layers;
use crate::parallel::{ParallelConfig, Topology};
use crate::pipelines::{EXPERTS, Model};
use crate::weights::{LANGUAGE_MODEL, Plan};

pub(super) fn is_divided(component: &str) -> bool {
    EXPERTS.contains(&component) || component == LANGUAGE_MODEL
}

/// Leaves a new model and its plan with this rank's share, or says why it cannot be divided so.
pub fn deal(model: &mut Model, plan: &mut Plan, parallel: &ParallelConfig) -> Result<()> {
    let ParallelConfig { topology, rank, .. } = *parallel;
    let Topology { tp_size: tensor, sp_size: sequence, cfg_size: guidance, .. } = topology;
    if topology.world_size() == 1 {
        return Ok(());
    }
    let is_video = model.pipeline().is_ok_and(|own| own.defaults.fps.is_some());
    require!(sequence == 1 || is_video, "sp_size applies only to a video model");
    let heads = match model {
        Model::Diffusion(pipeline) => pipeline.num_heads,
        Model::Language(language) => {
            require!(guidance == 1, "cfg_parallel applies only to a diffusion model");
            let language =
                Arc::get_mut(language).ok_or_else(|| failed!("a new model is shared"))?;
            let whole = language.page_shape;
            require!(
                whole.key_heads.is_multiple_of(tensor) || tensor.is_multiple_of(whole.key_heads),
                "tp_size {tensor} neither divides the model's {} key heads nor is a multiple of them",
                whole.key_heads
            );
            language.page_shape = layers::shard_kv_cache(whole, topology, rank);
            whole.heads
        }
    };
    let with = if sequence > 1 { format!(" × sp_size {sequence}") } else { String::new() };
    require!(
        heads.is_multiple_of(tensor * sequence),
        "tp_size {tensor}{with} does not divide the model's {heads} attention heads"
    );
    layers::shard_parameters(plan, is_divided, topology, rank)
}
