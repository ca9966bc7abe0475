//! What rank 0 asks of the others, and how they take it up.

use std::collections::HashMap;

use rollflow_kernels::Call;
use rollflow_kernels::Tensor;
use serde::{Deserialize, Serialize};

use super::Among;
use crate::engine::work::contained;
use crate::engine::{Change, Engine, ar, diffusion};
use crate::error::Result;
use crate::parallel::Mesh;

#[derive(Serialize, Deserialize)]
pub enum Duty {
    Denoise(diffusion::Stage),
    Write(ar::Stage),
    /// Take the change that comes next.
    Change,
    /// Send the share of the parameter with this full name.
    Publish(String),
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    among: Among,
    duty: Duty,
    /// Each call's tensors, by their places among those that follow, and its settings.
    calls: Vec<(Vec<usize>, Vec<usize>)>,
}

impl Duty {
    /// A tensor that calls share is sent once, and so is still shared when it arrives.
    pub(super) fn give(self, mesh: &Mesh, among: Among, calls: &[Call]) -> Result<()> {
        let (mut places, mut tensors) = (HashMap::new(), Vec::new());
        let mut place = |x: &Tensor| {
            *places.entry(x.id()).or_insert_with(|| {
                tensors.push(x.clone());
                tensors.len() - 1
            })
        };
        let outline =
            |own: &Call| (own.tensors.iter().map(&mut place).collect(), own.settings.clone());
        let order = Order { among, duty: self, calls: calls.iter().map(outline).collect() };
        let peers = mesh.peers(among.count(mesh.topology));
        peers.clone().try_for_each(|peer| mesh.send_json(peer, &order))?;
        let parcels = peers.filter(|_| !calls.is_empty()).map(|peer| (peer, &tensors[..]));
        mesh.exchange(&parcels.collect::<Vec<_>>()).map(drop)
    }
}

impl Order {
    pub fn carry_out(self, engine: &mut Engine, mesh: &Mesh) -> Result<()> {
        let Self { among, duty, calls } = self;
        let work = || {
            let from_first = [(0, &[][..])];
            let tensors = mesh.exchange(if calls.is_empty() { &[] } else { &from_first })?.concat();
            let calls = calls.into_iter().map(|(places, settings)| Call {
                tensors: places.iter().map(|&at| tensors[at].clone()).collect(),
                settings,
            });
            let (calls, catalog) = (calls.collect::<Vec<_>>(), &engine.stager.catalog);
            match duty {
                Duty::Denoise(stage) => stage.follow(engine, &calls),
                Duty::Write(stage) => stage.follow(engine, &calls),
                Duty::Change => engine.enact(Change::receive(mesh, catalog)?, &|| mesh.vote()),
                Duty::Publish(name) => {
                    engine.weights.send_shard(mesh, engine.kernels(), catalog.index_of(&name)?)
                }
            }
        };
        mesh.round(among.count(mesh.topology), || contained(work))
    }
}
