//! Which rank holds what. Ranks divide a matrix's outputs, never its inputs, so each sum is still
//! made in one place and in one order.

use std::ops::Range;

use crate::error::{Result, require};
use crate::parallel::{Axis, Topology};
use crate::weights::{Layout, Parameter, Partition, Plan};

const LAYER: &str = "model.layers.";
const EXPERT: &str = ".experts.";

/// The number that follows `mark` in its name.
fn number(parameter: &Parameter, mark: &str) -> Option<usize> {
    parameter.name.split_once(mark)?.1.split('.').next()?.parse().ok()
}

/// Deals out the parameters of the components that are `chosen`. All others stay with rank 0.
pub fn shard_parameters(
    plan: &mut Plan,
    chosen: impl Fn(&str) -> bool,
    topology: Topology,
    rank: usize,
) -> Result<()> {
    for (component, parameters) in &mut plan.components {
        let count = |mark| parameters.iter().filter_map(|own| Some(number(own, mark)? + 1)).max();
        let dealer =
            chosen(component.name).then(|| Dealer::new(topology, count(LAYER), count(EXPERT)));
        let dealer = dealer.transpose()?;
        for parameter in parameters {
            let rows = |rank| match &dealer {
                Some(dealer) => dealer.rows(parameter, rank),
                None => Ok(0..if rank == 0 { parameter.shape[0] } else { 0 }),
            };
            let rows = (0..topology.world_size()).map(rows).collect::<Result<_>>()?;
            parameter.partition = Partition::new(rows, rank);
        }
    }
    Ok(())
}

struct Dealer {
    topology: Topology,
    layers: usize,
    experts: usize,
}

impl Dealer {
    fn new(topology: Topology, layers: Option<usize>, experts: Option<usize>) -> Result<Self> {
        let (stages, groups) = (topology.pp_size, topology.ep_size);
        require!(stages == 1 || layers.is_some(), "pp_size applies only to a language model");
        require!(
            groups == 1 || experts.is_some(),
            "ep_size applies only to a language model that is a mixture of experts"
        );
        let (layers, experts) = (layers.unwrap_or(1), experts.unwrap_or(1));
        require!(stages <= layers, "pp_size {stages} is more than the model's {layers} layers");
        require!(
            experts.is_multiple_of(groups),
            "ep_size {groups} does not divide the model's {experts} experts"
        );
        Ok(Self { topology, layers, experts })
    }

    fn rows(&self, parameter: &Parameter, rank: usize) -> Result<Range<usize>> {
        let (seat, outputs) = (|axis| self.topology.group_rank(axis, rank), parameter.shape[0]);
        let is_whole = match parameter.layout {
            Layout::Vector => true,
            Layout::Embedding => parameter.shape.len() > 2,
            Layout::Matrix | Layout::Filter => false,
        };
        // The table and the head are with the first stage, where tokens are drawn.
        let is_in_stage = match number(parameter, LAYER) {
            Some(layer) => seat(Axis::Pipeline).shard(self.layers).contains(&layer),
            None => is_whole || seat(Axis::Pipeline).index == 0,
        };
        let expert = number(parameter, EXPERT);
        let is_ours = |expert| seat(Axis::Expert).shard(self.experts).contains(&expert);
        let seat = seat(if expert.is_some() { Axis::ExpertTensor } else { Axis::Tensor });
        require!(
            is_whole || seat.size <= outputs,
            "tp_size {} is more than the {outputs} outputs of {}",
            self.topology.tp_size,
            parameter.name
        );
        Ok(match is_in_stage && expert.is_none_or(is_ours) {
            true if is_whole => 0..outputs,
            true => seat.shard(outputs),
            false => 0..0,
        })
    }
}
