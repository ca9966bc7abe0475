//! Matching a plan with a checkpoint's tensors, by their names and shapes. Only headers are read.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::plan::{Component, Parameter, Plan};
use super::slices::by_published_name;
use super::{Module, TensorSource};
use crate::checkpoint::{Checkpoint, Keys, Shards, Stamp, contents};
use crate::error::{Error, Result, invalid};

/// The open files of every component in a plan.
pub struct WeightLoader<'a> {
    plan: &'a Plan,
    /// `None` for a model with random weights.
    shards: Vec<Option<Shards>>,
    pub(super) configs: HashMap<&'static str, Keys>,
}

/// A parameter with the stored tensor that has its name and shape.
pub struct Matched<'a> {
    pub(super) component: Component,
    pub parameter: &'a Parameter,
    pub source: TensorSource<'a>,
}

/// A file or folder that stood in for one of a checkpoint's components.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WeightFile {
    pub path: String,
    /// The hub commit, for a file from the hub.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// The types that its tensors are stored in.
    pub types: BTreeSet<String>,
    /// Of the first few values of each tensor. It tells files apart, whatever they are called.
    pub sample_hash: String,
}

impl Component {
    /// Downloads its files if need be.
    pub fn open(&self, checkpoint: &Checkpoint) -> Result<Shards> {
        match checkpoint.replacement(self.name, self.stem, self.class)? {
            Some(replacement) => Ok(replacement.shards),
            None => Shards::open(checkpoint, self.folder(), self.stem),
        }
    }

    pub fn config_folder<'a>(&self, checkpoint: &Checkpoint<'a>) -> Result<Checkpoint<'a>> {
        match self.folder() {
            "" => Ok(checkpoint.folder("")),
            folder => checkpoint.config_folder(folder),
        }
    }

    /// Describes what stands in for this component, if anything does, and notes in `parameters` which
    /// stay quantized.
    pub(super) fn survey(
        &self,
        checkpoint: &Checkpoint,
        parameters: &mut [Parameter],
    ) -> Result<Option<WeightFile>> {
        let Some(replacement) = checkpoint.replacement(self.name, self.stem, self.class)? else {
            return Ok(None);
        };
        let sources =
            match_shards(self, parameters.iter().map(Parameter::as_module), &replacement.shards)?;
        let is_named = checkpoint.replaced_components().any(|name| name == self.name);
        if is_named && contents::parts(&replacement.shards.tensors()?).len() > 1 {
            let (path, name) = (&replacement.path.given, self.name);
            tracing::info!(
                "{path} holds several models; each needs a path of its own, and this one is for {name}"
            );
        }
        let mut hasher = Sha256::new();
        for (parameter, source) in parameters.iter_mut().zip(&sources) {
            parameter.quantization =
                parameter.stored_quantization(source).or(parameter.quantization);
            source
                .hash_sample(&parameter.shape, &mut hasher)
                .map_err(|error| error.within(&replacement.shards.entry))?;
        }
        Ok(Some(WeightFile {
            path: replacement.path.given.clone(),
            revision: replacement.path.root.commit().map(str::to_owned),
            types: sources.iter().map(TensorSource::type_name).collect(),
            sample_hash: format!("{:.16x}", hasher.finalize()),
        }))
    }
}

impl<'a> WeightLoader<'a> {
    pub fn open(plan: &'a Plan, checkpoint: &Checkpoint) -> Result<Self> {
        let open = |(component, _): &(Component, _)| {
            checkpoint.random_files().is_none().then(|| component.open(checkpoint)).transpose()
        };
        let config = |(component, _): &(Component, _)| {
            let folder = component.config_folder(checkpoint)?;
            Ok((component.name, folder.resolved("config.json", component.class)?))
        };
        Ok(Self {
            plan,
            shards: plan.components.iter().map(open).collect::<Result<_>>()?,
            configs: plan.components.iter().map(config).collect::<Result<_>>()?,
        })
    }

    /// For each component, the file that was chosen and its tensors.
    pub fn matched(&self) -> Result<Vec<(&str, Vec<Matched<'_>>)>> {
        let mut files = Vec::new();
        for (&(component, ref parameters), shards) in self.plan.components.iter().zip(&self.shards)
        {
            let random = |parameter| TensorSource::random(component.name, parameter);
            let wanted = parameters.iter().map(Parameter::as_module);
            let (entry, sources) = match shards {
                Some(shards) => (shards.entry.as_str(), match_shards(&component, wanted, shards)?),
                None => ("", parameters.iter().map(random).collect()),
            };
            let matched = |(parameter, source)| Matched { component, parameter, source };
            files.push((entry, parameters.iter().zip(sources).map(matched).collect()));
        }
        Ok(files)
    }

    /// The length and modification time of each component's files.
    pub fn stamps(&self) -> HashMap<&'static str, Vec<Stamp>> {
        let components = self.plan.components.iter().zip(&self.shards);
        components
            .filter_map(|((component, _), shards)| {
                Some((component.name, shards.as_ref()?.stamps()))
            })
            .collect()
    }

    pub(super) fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().flatten().try_for_each(Shards::check_unchanged)
    }
}

/// A part of a tensor's name, and what it means if that tensor is missing or is left over.
const TELLTALES: [(&str, &str); 3] = [
    ("guidance_embedder", GUIDANCE),
    ("guidance_in", GUIDANCE),
    ("__index_timestep_zero__", "it marks Qwen-Image-Edit-2511, which is not this model"),
];
const GUIDANCE: &str = "the weights and the configuration's guidance_embeds disagree. FLUX.1-dev and FLUX.2-dev have \
    a guidance embedder, and FLUX.1-schnell and Klein have none, so give the --model that the weights belong to";

/// A source for each of the `wanted` parameters. The shards may hold nothing else.
pub(super) fn match_shards<'a, 'w>(
    component: &Component,
    wanted: impl Iterator<Item = Module<'w>>,
    shards: &'a Shards,
) -> Result<Vec<TensorSource<'a>>> {
    const PROJECTION: &str = "text_projection.weight";
    let mismatch =
        |name: &str, error: Error| match TELLTALES.iter().find(|(mark, _)| name.contains(mark)) {
            Some((_, meaning)) => invalid!("{error}: {meaning}"),
            None => invalid!(
                "{error}; in config.json, the tensors follow from {}",
                component.class.shape_keys().join(", ")
            ),
        };
    let wanted: Vec<Module> = wanted.collect();
    let matched = || {
        let tensors = shards.weights(component.name, component.class)?;
        let mut stored = by_published_name(component, &wanted, &tensors, shards.is_single_file)?;
        let mut sources = Vec::new();
        for &Module { name, shape } in &wanted {
            let source = match stored.remove(name) {
                Some(slice) if slice.shape == shape => slice.shaped(name, shape)?,
                Some(slice) => slice.shaped(name, shape).map_err(|error| mismatch("", error))?,
                // SD3 takes CLIP-L's pooled output as it is, so its maker's files have no projection.
                None if shards.is_single_file
                    && (component.name, name) == ("text_encoder", PROJECTION)
                    && shape[0] == shape[1] =>
                {
                    TensorSource::identity(shape[0])
                }
                None => return Err(mismatch(name, invalid!("tensor {name} is missing"))),
            };
            sources.push(source.named(format!("{}.{name}", component.name)));
        }
        // One CLIP-L file serves SD3 and FLUX.1, which has no use for the projection.
        stored.retain(|name, _| !(shards.is_single_file && name == PROJECTION));
        let Some(name) = stored.keys().next() else { return Ok(sources) };
        let extra = format!("{} such tensors", stored.len());
        Err(mismatch(
            name,
            invalid!("tensor {name} has no place in the configured model ({extra})"),
        ))
    };
    matched().map_err(|error: Error| error.within(&shards.entry))
}
