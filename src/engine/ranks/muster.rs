//! Loading a model on all ranks: they meet, make sure that it is one model, and take their shares.

use std::sync::Arc;

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::children::Children;
use super::layout::is_divided;
use super::{Crew, Member};
use crate::engine::work::contained;
use crate::engine::{Blueprint, Edit, Engine};
use crate::error::{Result, require};
use crate::options::KernelChoice;
use crate::parallel::{AgreedSettings, Mesh};

impl Blueprint<'_> {
    /// Models' names may differ, since nodes may keep one in different folders.
    pub(super) fn terms(&self) -> Result<AgreedSettings> {
        let mut configuration = Sha256::new();
        for (component, _) in self.plan.components.iter().filter(|(own, _)| is_divided(own.name)) {
            let file = format!("{}/config.json", component.folder());
            let json: Option<Value> =
                self.checkpoint.optional_json(file.trim_start_matches('/'))?;
            configuration.update(json.unwrap_or_default().to_string());
        }
        let (options, is_gpu) = (self.options, self.hardware.kernels.is_gpu());
        let dtype = options.dtype.filter(|_| !is_gpu);
        let is_fast = options.kernels == KernelChoice::Fast;
        let libraries = self.hardware.kernels.cuda_libraries();
        let terms = [
            ("rollflow", env!("CARGO_PKG_VERSION").to_owned()),
            ("model's architecture", self.model.architecture().to_owned()),
            ("model's configuration", format!("{:.12x}", configuration.finalize())),
            ("device", if is_gpu { "cuda" } else { "cpu" }.to_owned()),
            ("cuBLASLt", libraries.map(|versions| versions.cublaslt.clone()).unwrap_or_default()),
            ("NVRTC", libraries.map(|versions| versions.nvrtc.clone()).unwrap_or_default()),
            ("dtype", dtype.map_or("auto".to_owned(), |own| own.to_string())),
            ("kernels", if is_fast { "fast" } else { "reference" }.to_owned()),
        ];
        let sizes = options.parallel.topology.options().map(|(name, own)| (name, own.to_string()));
        Ok(terms.into_iter().chain(sizes).map(|(name, own)| (name.to_owned(), own)).collect())
    }

    /// Rank 0's part.
    pub(in crate::engine) fn muster(self) -> Result<(Engine, Edit)> {
        let parallel = &self.options.parallel;
        require!(parallel.rank == 0, "node_rank above 0 applies only to `rollflow serve`");
        let (mut meeting, terms) = (parallel.rendezvous()?, self.terms()?);
        let listener = meeting.open()?;
        let children = Children::start(&self, &meeting, 1..parallel.topology.ranks_per_node())?;
        let mesh = meeting.host(listener, &terms, || children.check())?;
        self.load_in(Crew { mesh: Arc::new(mesh), _children: children })
    }

    pub(super) fn load_in(mut self, crew: Crew) -> Result<(Engine, Edit)> {
        let (mesh, ranks) = (&*crew.mesh, crew.mesh.topology.world_size());
        let downloads = mesh.rank.is_multiple_of(mesh.topology.ranks_per_node());
        mesh.round(ranks, || {
            contained(|| downloads.then(|| self.sources()).transpose().map(drop))
        })?;
        mesh.round(ranks, || contained(|| self.agree(mesh)))?;
        let load = || {
            let (mut engine, adapters) = self.assemble()?;
            match mesh.rank {
                0 => mesh.peers(ranks).try_for_each(|peer| {
                    mesh.receive_json(peer).map(|member: Member| engine.members.push(member))
                }),
                _ => mesh.send_json(0, &engine.members[0]),
            }?;
            Ok((engine, adapters))
        };
        let (engine, adapters) = mesh.round(ranks, || contained(load))?;
        Ok((Engine { crew: Some(crew), ..engine }, adapters))
    }

    /// Rank 0 hands out pages by number, so all have as many as it has.
    fn agree(&mut self, mesh: &Mesh) -> Result<()> {
        let sample = self.sources()?.sample_hash(is_divided)?;
        if mesh.rank == 0 {
            let own = (&sample, self.text.pages);
            mesh.peers(mesh.topology.world_size())
                .try_for_each(|peer| mesh.send_json(peer, &own))?;
        } else {
            let first: String;
            (first, self.text.pages) = mesh.receive_json(0)?;
            let name = self.checkpoint.name();
            require!(first == sample, "its model, {name}, has other weights than node 0's");
        }
        if self.hardware.kernels.is_gpu() { mesh.join_gpus(&self.hardware.kernels) } else { Ok(()) }
    }

    pub(in crate::engine) fn member(&self, weight_bytes: usize) -> Member {
        let (parallel, device) = (&self.options.parallel, self.hardware.kernels.device_name());
        Member {
            rank: parallel.rank,
            node: parallel.node(),
            pid: std::process::id(),
            device,
            weight_bytes,
        }
    }
}
