//! Which rank holds which parameters. Matrices are column-parallel only, never row-parallel, so
//! every dot product is still computed on one rank and in one order.

use std::ops::Range;

use crate::error::{Result, require};
use crate::parallel::{Axis, Topology};
use crate::weights::{Layout, Parameter, Partition, Plan};

const LAYER: &str = "model.layers.";
const EXPERT: &str = ".experts.";

/// The number that follows `prefix` in the parameter's name.
fn index_after(parameter: &Parameter, prefix: &str) -> Option<usize> {
    parameter.name.split_once(prefix)?.1.split('.').next()?.parse().ok()
}

/// Shards the components for which `is_sharded` holds. All others stay on rank 0.
pub fn shard_parameters(
    plan: &mut Plan,
    is_sharded: impl Fn(&str) -> bool,
    topology: Topology,
    rank: usize,
) -> Result<()> {
    for (component, parameters) in &mut plan.components {
        let count = |prefix| {
            parameters.iter().filter_map(|param| Some(index_after(param, prefix)? + 1)).max()
        };
        let sharder =
            is_sharded(component.name).then(|| Sharder::new(topology, count(LAYER), count(EXPERT)));
        let sharder = sharder.transpose()?;
        for parameter in parameters {
            let rows = |rank| match &sharder {
                Some(sharder) => sharder.rows(parameter, rank),
                None => Ok(0..if rank == 0 { parameter.shape[0] } else { 0 }),
            };
            let rows = (0..topology.world_size()).map(rows).collect::<Result<_>>()?;
            parameter.partition = Partition::new(rows, rank);
        }
    }
    Ok(())
}

struct Sharder {
    topology: Topology,
    layers: usize,
    experts: usize,
}

impl Sharder {
    fn new(topology: Topology, layers: Option<usize>, experts: Option<usize>) -> Result<Self> {
        let Topology { pp_size, ep_size, .. } = topology;
        require!(pp_size == 1 || layers.is_some(), "pp_size applies only to a language model");
        require!(
            ep_size == 1 || experts.is_some(),
            "ep_size applies only to a language model that is a mixture of experts"
        );
        let [layers, experts] = [layers, experts].map(|count| count.unwrap_or(1));
        require!(pp_size <= layers, "pp_size {pp_size} is more than the model's {layers} layers");
        let is_even = experts.is_multiple_of(ep_size);
        require!(is_even, "ep_size {ep_size} does not divide the model's {experts} experts");
        Ok(Self { topology, layers, experts })
    }

    fn rows(&self, parameter: &Parameter, rank: usize) -> Result<Range<usize>> {
        let rank_on = |axis| self.topology.group_rank(axis, rank);
        let outputs = parameter.shape[0];
        let is_replicated = match parameter.layout {
            Layout::Vector => true,
            Layout::Embedding => parameter.shape.len() > 2,
            Layout::Matrix | Layout::Filter => false,
        };
        // The embedding and the LM head are on the first stage, which samples the tokens.
        let is_in_stage = match index_after(parameter, LAYER) {
            Some(layer) => rank_on(Axis::Pipeline).shard(self.layers).contains(&layer),
            None => is_replicated || rank_on(Axis::Pipeline).index == 0,
        };
        let expert = index_after(parameter, EXPERT);
        let is_local = |expert| rank_on(Axis::Expert).shard(self.experts).contains(&expert);
        let group_rank = rank_on(if expert.is_some() { Axis::ExpertTensor } else { Axis::Tensor });
        require!(
            is_replicated || group_rank.size <= outputs,
            "tp_size {} is more than the {outputs} outputs of {}",
            self.topology.tp_size,
            parameter.name
        );
        Ok(match is_in_stage && expert.is_none_or(is_local) {
            true if is_replicated => 0..outputs,
            true => group_rank.shard(outputs),
            false => 0..0,
        })
    }
}
