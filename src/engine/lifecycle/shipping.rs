//! A change on its way from rank 0 to another, which gets only its own share.

use rollflow_kernels::Kernels;
use serde::{Deserialize, Serialize};

use super::{Change, Edit, Tag};
use crate::error::Result;
use crate::parallel::Mesh;
use crate::weights::{Adapter, Catalog, StagedWeights};

/// Versions, and which adapters are active, are rank 0's alone.
#[derive(Serialize, Deserialize)]
enum Outline {
    Weights,
    Adapters { added: usize, remove: Option<String> },
    Sleep { tags: Vec<Tag>, discards: bool },
    Wake(Vec<Tag>),
}

impl Change {
    pub(super) fn ship(
        &self,
        mesh: &Mesh,
        kernels: &Kernels,
        catalog: &Catalog,
        peer: usize,
    ) -> Result<()> {
        let announce = |outline: Outline| mesh.send_json(peer, &outline);
        match self {
            Self::Weights(staged, _) => announce(Outline::Weights)
                .and_then(|()| staged.send_to(mesh, kernels, catalog, peer)),
            Self::Adapters(Edit { add, remove, .. }, _) => {
                announce(Outline::Adapters { added: add.len(), remove: remove.clone() })?;
                add.iter().try_for_each(|adapter| adapter.send_to(mesh, kernels, catalog, peer))
            }
            Self::Version(_) => unreachable!("it needs no other rank"),
            Self::Sleep { tags, discards } => {
                announce(Outline::Sleep { tags: tags.clone(), discards: *discards })
            }
            Self::Wake(tags) => announce(Outline::Wake(tags.clone())),
        }
    }

    pub(in crate::engine) fn receive(mesh: &Mesh, catalog: &Catalog) -> Result<Self> {
        Ok(match mesh.receive_json(0)? {
            Outline::Weights => Self::Weights(StagedWeights::receive(mesh, catalog)?, None),
            Outline::Adapters { added, remove } => {
                let add = (0..added).map(|_| Adapter::receive(mesh, catalog));
                Self::Adapters(
                    Edit { add: add.collect::<Result<_>>()?, remove, ..Edit::default() },
                    None,
                )
            }
            Outline::Sleep { tags, discards } => Self::Sleep { tags, discards },
            Outline::Wake(tags) => Self::Wake(tags),
        })
    }
}
