//! An engine's ranks as its options give them, and which layouts a model can take.

use std::net::{Ipv4Addr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Result, failed, invalid, require};
use crate::layers;
use crate::parallel::{Key, Meeting, Topology};
use crate::pipelines::{EXPERTS, Model};
use crate::weights::{LANGUAGE_MODEL, Plan};

#[derive(Clone, Debug)]
pub struct Team {
    pub topology: Topology,
    /// This process's, or on a headless node the first of its children's.
    pub rank: usize,
    /// `dist_init_addr`.
    pub address: Option<String>,
    pub key: Option<Key>,
    pub patience: Duration,
}

impl Team {
    pub fn of(topology: Topology) -> Self {
        Self { topology, rank: 0, address: None, key: None, patience: Duration::from_secs(1800) }
    }

    pub fn node(&self) -> usize {
        self.topology.node_of(self.rank)
    }

    /// One node's ranks meet on loopback, under a key that only they are told.
    pub fn meeting(&self) -> Result<Meeting> {
        let Self { topology, patience, .. } = *self;
        if topology.nodes == 1 {
            let address = (Ipv4Addr::LOCALHOST, 0).into();
            return Ok(Meeting { topology, address, key: Key::drawn()?, patience });
        }
        let text = self.address.as_deref().ok_or_else(|| {
            invalid!("nnodes {} needs dist_init_addr: a host and port of node 0", topology.nodes)
        })?;
        let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(|own| own.is_ipv6()));
        let address = found.filter(|own| own.port() != 0 && !own.ip().is_unspecified());
        let address = address.ok_or_else(|| {
            invalid!("dist_init_addr `{text}` is not a HOST:PORT at which node 0 can be reached")
        })?;
        require!(
            self.key.is_some() || address.ip().is_loopback(),
            "nodes that meet off loopback need the same dist_key, or else the same api_key"
        );
        Ok(Meeting { topology, address, key: self.key.clone().unwrap_or_default(), patience })
    }
}

pub(super) fn is_divided(component: &str) -> bool {
    EXPERTS.contains(&component) || component == LANGUAGE_MODEL
}

/// Leaves a new model and its plan with this rank's share, or says why it cannot be divided so.
pub fn deal(model: &mut Model, plan: &mut Plan, team: &Team) -> Result<()> {
    let Team { topology, rank, .. } = *team;
    let Topology { tensor, sequence, guidance, .. } = topology;
    if topology.ranks() == 1 {
        return Ok(());
    }
    let is_video = model.pipeline().is_ok_and(|own| own.defaults.fps.is_some());
    require!(sequence == 1 || is_video, "sp_size applies only to a video model");
    let heads = match model {
        Model::Diffusion(pipeline) => pipeline.heads,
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
