//! An engine's ranks, as its options give them.

use std::net::{Ipv4Addr, ToSocketAddrs};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DistKey, Rendezvous, Topology};
use crate::error::{Result, invalid, require};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ParallelConfig {
    pub topology: Topology,
    /// This process's rank. On a headless node, the rank of its first worker.
    pub rank: usize,
    pub dist_init_addr: Option<String>,
    pub key: Option<DistKey>,
    pub timeout: Duration,
}

impl ParallelConfig {
    /// Rank 0 of another topology, with the same timeout and no rendezvous address.
    pub fn with_topology(&self, topology: Topology) -> Self {
        Self { topology, rank: 0, dist_init_addr: None, key: None, timeout: self.timeout }
    }

    pub fn node(&self) -> usize {
        self.topology.node_of(self.rank)
    }

    /// The ranks of a single node meet on loopback, under a random key.
    pub fn rendezvous(&self) -> Result<Rendezvous> {
        let Self { topology, timeout, .. } = *self;
        if topology.nnodes == 1 {
            let address = (Ipv4Addr::LOCALHOST, 0).into();
            return Ok(Rendezvous { topology, address, key: DistKey::random()?, timeout });
        }
        let text = self.dist_init_addr.as_deref().ok_or_else(|| {
            invalid!("nnodes {} needs dist_init_addr: a host and port of node 0", topology.nnodes)
        })?;
        let address = text
            .to_socket_addrs()
            .ok()
            .and_then(|addresses| addresses.min_by_key(|address| address.is_ipv6()))
            .filter(|address| address.port() != 0 && !address.ip().is_unspecified())
            .ok_or_else(|| {
                invalid!(
                    "dist_init_addr `{text}` is not a HOST:PORT at which node 0 can be reached"
                )
            })?;
        require!(
            self.key.is_some() || address.ip().is_loopback(),
            "nodes that meet off loopback need the same dist_key, or else the same api_key"
        );
        Ok(Rendezvous { topology, address, key: self.key.clone().unwrap_or_default(), timeout })
    }
}
