//! Binding an adapter's tensors to a model's layers. A tensor that could change the result either
//! finds its layer or fails the load.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::dense::{self, Diff};
use super::dora::{self, Dora};
use super::embeddings::SavedEmbedding;
use super::files::AdapterFile;
use super::keys::{self, DENOISER, KeyIndex, Role, Target};
use super::layer::{LayerTensors, Method};
use super::peft::PeftConfig;
use super::{BaseModel, KeyMap, lycoris, unbound};
use crate::checkpoint::{Stored, Tensors};
use crate::error::{Error, Result, invalid, listed, require};
use crate::progress::Report;
use crate::weights::{
    Adapter, AdapterParts, Catalog, LoraPair, ParamInfo, SharedBucket, TensorSource,
};

const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Default)]
pub struct AdapterLimits {
    /// The endings of the names of the layers that may be adapted; by default, all.
    pub target_modules: Option<Vec<String>>,
    /// Whether a trainer may send rsLoRA, and ranks and alphas for single layers.
    pub is_extended: bool,
    pub max_rank: Option<usize>,
}

/// Which of WAN 2.2's experts an adapter applies to, when its keys do not say.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TargetExpert {
    /// The first expert.
    AsNamed,
    Second,
    /// Every expert that the model has.
    All,
}

const SECOND_EXPERT: &str = "transformer_2";

impl TargetExpert {
    pub fn named(target: &str) -> Option<Self> {
        let known = [(DENOISER, Self::AsNamed), (SECOND_EXPERT, Self::Second), ("all", Self::All)];
        known.iter().find(|(name, _)| *name == target).map(|(_, experts)| *experts)
    }
}

/// An adapter's tensors, once each has found its parameter.
#[derive(Default)]
struct Bound<'a> {
    parts: AdapterParts<'a>,
    /// They join `parts` once it is known which expert's weights they divide by.
    doras: Vec<Dora<'a>>,
    embeddings: Vec<SavedEmbedding<'a>>,
    ignored_keys: Vec<&'a str>,
}

impl<'a> Bound<'a> {
    fn add(&mut self, key: &str, difference: Diff<'a>) -> Result<()> {
        match difference {
            Diff::Matrix(pair) => self.parts.pairs.push(*pair),
            Diff::Vector(offset) => {
                let (id, entry) = offset.vector;
                let is_new = self.parts.offsets.iter().all(|other| other.vector.0 != id);
                require!(is_new, "{key} is a second difference for {}", entry.full_name());
                self.parts.offsets.push(*offset);
            }
        }
        Ok(())
    }

    fn stage(
        self,
        name: &str,
        path: Option<&str>,
        bucket: Option<SharedBucket>,
    ) -> Result<Adapter> {
        let mut adapter = Adapter::stage(name, path, self.parts, &self.ignored_keys, bucket)?;
        let embeddings = self.embeddings.iter();
        adapter.base_copies =
            embeddings.map(|saved| (saved.parameter, saved.key.to_owned())).collect();
        Ok(adapter)
    }
}

/// Every key from a trainer must bind, since an unbound one is a bug in the training run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Trainer,
    File,
}

#[derive(Clone)]
pub struct AdapterLoader {
    catalog: Arc<Catalog>,
    pub base: BaseModel,
    key_map: KeyMap,
    limits: AdapterLimits,
}

/// Where scales come from, beside `alpha` tensors.
struct Scaling<'a> {
    configs: &'a HashMap<&'static str, Arc<PeftConfig>>,
    /// Overrides every other alpha.
    alpha: Option<f64>,
}

fn is_named_by(entry: &ParamInfo, target: &str) -> bool {
    let name = format!(".{}.{}", entry.component.name, entry.module());
    ["all", "all-linear"].contains(&target) || name.ends_with(&format!(".{target}"))
}

impl AdapterLoader {
    pub fn new(
        catalog: Arc<Catalog>,
        base: BaseModel,
        key_map: KeyMap,
        limits: AdapterLimits,
    ) -> Result<Self> {
        for target in limits.target_modules.iter().flatten() {
            require!(
                catalog.linears().any(|(_, entry)| is_named_by(entry, target)),
                "lora_target_modules has `{target}`, which no linear layer's name ends in"
            );
        }
        Ok(Self { catalog, base, key_map, limits })
    }

    /// A loader that admits any layer and any rank.
    pub fn unrestricted(&self) -> Self {
        Self { limits: AdapterLimits::default(), ..self.clone() }
    }

    /// An adapter from a trainer, with PEFT's configuration.
    pub fn load_tensors(&self, name: &str, tensors: &Tensors, config: &Value) -> Result<Adapter> {
        self.bind_sent(name, tensors, config)?.stage(name, None, None)
    }

    /// The same, for `tensors` that lie in `bucket`.
    pub fn load_shared(
        &self,
        name: &str,
        tensors: &Tensors,
        config: &Value,
        bucket: SharedBucket,
    ) -> Result<Adapter> {
        // The host would have to read any other kind of tensor.
        for (key, _) in tensors.iter() {
            require!(
                keys::split(key).is_some_and(|(_, role)| role.method() == Some(Method::Lora)),
                "{key} cannot come through cuda_ipc, which takes only lora_A, lora_B and lora_B.bias; \
                 send this adapter as a tensor message"
            );
        }
        self.bind_sent(name, tensors, config)?.stage(name, None, Some(bucket))
    }

    fn bind_sent<'a>(
        &'a self,
        name: &str,
        tensors: &'a Tensors,
        config: &Value,
    ) -> Result<Bound<'a>> {
        let config = PeftConfig::parse(config, self.limits.is_extended);
        let config =
            Arc::new(config.map_err(|error| error.within("peft_config").for_field("peft_config"))?);
        let is_alpha = |key| keys::split(key).is_some_and(|(_, role)| role == Role::Alpha);
        let alpha = tensors.iter().find(|(key, _)| is_alpha(key));
        if let Some((key, _)) = alpha.filter(|_| !self.limits.is_extended) {
            return Err(invalid!(
                "{key} is an alpha for one layer, which like alpha_pattern needs --lora-scaling extended"
            ));
        }
        for (key, role) in tensors.iter().filter_map(|(key, _)| Some((key, keys::split(key)?.1))) {
            let is_lora = role == Role::Alpha || role.method() == Some(Method::Lora);
            let method = role.method().map_or("DoRA (use_dora)", Method::name);
            require!(
                is_lora,
                "{key} belongs to {method}, which is read from files and cannot be sent as tensors"
            );
        }
        let configs =
            self.catalog.components().into_iter().map(|model| (model.name, config.clone()));
        let scaling = Scaling { configs: &configs.collect(), alpha: None };
        self.bind(name, &Vec::from_iter(tensors.iter()), &scaling, Origin::Trainer)
    }

    /// An adapter from a file, a folder or the hub, with the scales that it carries.
    pub fn load_file(
        &self,
        name: &str,
        path: &str,
        experts: TargetExpert,
        alpha: Option<f64>,
        report: Report,
    ) -> Result<Adapter> {
        let file = AdapterFile::open(path, report)?;
        let bind = || {
            let mut configs = HashMap::new();
            for component in self.catalog.components() {
                if let Some(config) = file.config(component.name)? {
                    configs.insert(component.name, Arc::new(PeftConfig::parse_file(config)?));
                }
            }
            let scaling = Scaling { configs: &configs, alpha };
            let weights = file.weights()?;
            let tensors =
                Vec::from_iter(weights.iter().map(|(key, tensor)| (key.as_str(), *tensor)));
            let mut bound =
                self.retarget(self.bind(name, &tensors, &scaling, Origin::File)?, experts)?;
            dora::resolve(
                std::mem::take(&mut bound.doras),
                &self.base,
                &self.catalog,
                &mut bound.parts,
            )?;
            let ignored_keys = bound.ignored_keys.clone();
            let adapter = bound.stage(name, Some(path), None)?;
            file.tensors.check_unchanged()?;
            if !ignored_keys.is_empty() {
                tracing::warn!(
                    "adapter {path}: {} keys are passed over, since this model lacks their layers or they add zero: {}",
                    ignored_keys.len(),
                    listed(&ignored_keys)
                );
            }
            Ok::<_, Error>(adapter)
        };
        bind().map_err(|error| error.within(format!("adapter {path}")))
    }

    /// Moves or copies what is bound to the first expert to the second, which has the same layers.
    fn retarget<'a>(&'a self, mut bound: Bound<'a>, experts: TargetExpert) -> Result<Bound<'a>> {
        let AdapterParts { pairs, kroneckers, offsets, .. } = &mut bound.parts;
        let layers =
            pairs.iter().chain(bound.doras.iter().map(|dora| &dora.pair)).map(|pair| pair.layer.1);
        let layers = layers.chain(kroneckers.iter().map(|product| product.layer.1));
        let mut entries = layers.chain(offsets.iter().map(|offset| offset.vector.1));
        let names_second = entries.any(|entry| entry.component.name == SECOND_EXPERT);
        let second = self.catalog.component(SECOND_EXPERT);
        let has_only_one = experts == TargetExpert::All && second.is_err();
        if experts == TargetExpert::AsNamed || names_second || has_only_one {
            return Ok(bound);
        }
        second?;
        fn move_to_second<'a, Id: Copy, T: Clone>(
            items: &mut Vec<T>,
            candidates: impl Iterator<Item = (Id, &'a ParamInfo)>,
            keeps_first: bool,
            target: fn(&mut T) -> &mut (Id, &'a ParamInfo),
        ) {
            let seconds: HashMap<_, _> = candidates
                .filter(|(_, entry)| entry.component.name == SECOND_EXPERT)
                .map(|second| (&second.1.name, second))
                .collect();
            for mut item in std::mem::take(items) {
                if target(&mut item).1.component.name == DENOISER {
                    items.extend(keeps_first.then(|| item.clone()));
                    *target(&mut item) = seconds[&target(&mut item).1.name];
                }
                items.push(item);
            }
        }
        let to_all = experts == TargetExpert::All;
        let linears = || self.catalog.linears();
        move_to_second(pairs, linears(), to_all, |pair| &mut pair.layer);
        move_to_second(kroneckers, linears(), to_all, |product| &mut product.layer);
        move_to_second(&mut bound.doras, linears(), to_all, |dora| &mut dora.pair.layer);
        move_to_second(offsets, self.catalog.vectors(), to_all, |diff| &mut diff.vector);
        Ok(bound)
    }

    fn bind<'a>(
        &'a self,
        name: &str,
        tensors: &[(&'a str, Stored<'a>)],
        scaling: &Scaling,
        origin: Origin,
    ) -> Result<Bound<'a>> {
        require!(
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
            "an adapter's name has 1 to {MAX_NAME_BYTES} bytes, and no control characters"
        );
        let names = KeyIndex::new(&self.catalog, self.key_map);
        let mut bound = Bound::default();
        let mut keys_by_layer = HashMap::new();
        for (stem, (targets, group)) in self.groups(&names, tensors, origin, &mut bound)? {
            for target @ ((id, _), _) in targets {
                if let Some(other) = keys_by_layer.insert(id, stem) {
                    return Err(invalid!("{other} and {stem} name the same layer"));
                }
                self.bind_layer(&group, target, scaling, origin, &mut bound)?;
            }
        }
        let count = tensors.len();
        require!(count > 0, "the adapter has no tensors");
        require!(bound.embeddings.len() < count, "the adapter has only saved embeddings");
        for saved in &bound.embeddings {
            saved.check_equals(&self.base, &self.catalog)?;
        }
        Ok(bound)
    }

    /// Sorts the tensors by layer. Full differences go straight into `bound`.
    fn groups<'a, 'n>(
        &self,
        names: &'n KeyIndex<'a>,
        tensors: &[(&'a str, Stored<'a>)],
        origin: Origin,
        bound: &mut Bound<'a>,
    ) -> Result<BTreeMap<&'a str, (&'n [Target<'a>], LayerTensors<'a>)>> {
        let is_allowed = |entry: &ParamInfo| {
            let targets = self.limits.target_modules.as_ref();
            targets.is_none_or(|targets| targets.iter().any(|target| is_named_by(entry, target)))
        };
        let mut groups = BTreeMap::new();
        let mut unbound = Vec::new();
        let mut excluded = Vec::new();
        for &(key, tensor) in tensors {
            let found =
                keys::split(key).and_then(|(stem, role)| Some((stem, role, names.find(stem)?)));
            let Some((stem, role, targets)) = found else {
                if let Some(saved) = SavedEmbedding::find(&self.catalog, key, tensor) {
                    bound.embeddings.push(saved);
                    continue;
                }
                let differences = dense::bind(names, key, tensor)?;
                if differences.is_empty() {
                    unbound.push(key);
                } else if !differences.iter().all(|difference| is_allowed(difference.entry())) {
                    excluded.push(key);
                }
                differences.into_iter().try_for_each(|difference| bound.add(key, difference))?;
                continue;
            };
            if !targets.iter().all(|((_, entry), _)| is_allowed(entry)) {
                excluded.push(key);
            }
            let (_, group) = groups.entry(stem).or_insert((targets, LayerTensors::new(stem)));
            group.insert(role, key, tensor)?;
        }
        let binds_any = unbound.len() + bound.embeddings.len() < tensors.len();
        let needed = match origin {
            Origin::File if binds_any => unbound::needed(&unbound, tensors, self.key_map)?,
            _ => unbound.clone(),
        };
        if !needed.is_empty() {
            return Err(unbound::refusal(&needed));
        }
        bound.ignored_keys = unbound;
        require!(
            excluded.is_empty(),
            "{} keys are for layers outside --lora-target-modules: {}",
            excluded.len(),
            listed(&excluded)
        );
        Ok(groups)
    }

    fn bind_layer<'a>(
        &self,
        tensors: &LayerTensors<'a>,
        target: &Target<'a>,
        scaling: &Scaling,
        origin: Origin,
        bound: &mut Bound<'a>,
    ) -> Result<()> {
        let (stem, ((_, entry), _)) = (tensors.stem, target);
        let config = scaling.configs.get(entry.component.name);
        let scale_of = |rank: Option<usize>| {
            if let Some((rank, max)) = rank.zip(self.limits.max_rank) {
                require!(rank <= max, "{stem} has rank {rank}, and max_lora_rank is {max}");
            }
            let alpha = scaling.alpha.or(tensors.alpha()?);
            let full_name = format!("{}.{}", entry.component.name, entry.module());
            let names: Vec<&str> =
                [&*full_name].into_iter().chain(keys::module_names(entry)).collect();
            let scale = match config {
                Some(config) => config.scale(&names, rank, alpha)?,
                // A LoKr of two whole factors has no rank, and its alpha means nothing.
                None => alpha.zip(rank).map_or(1.0, |(alpha, rank)| alpha / rank as f64),
            } as f32;
            require!(scale.is_finite(), "the scale of {stem} is {scale}");
            Ok(scale)
        };
        let magnitudes = tensors.get(Role::Magnitude);
        let needs_magnitudes = config.is_some_and(|config| config.uses_dora);
        require!(
            magnitudes.is_some() || !needs_magnitudes,
            "use_dora is true, but {stem} has no lora_magnitude_vector"
        );
        let pair = match tensors.method()? {
            Method::Lora => {
                lora(tensors, target, &scale_of, config.and_then(|config| config.has_bias), origin)?
            }
            Method::LoHa => lycoris::loha(tensors, target, &scale_of)?,
            Method::LoKr => {
                require!(
                    magnitudes.is_none(),
                    "{stem} is a LoKr with DoRA's magnitudes, which is not supported"
                );
                bound.parts.kroneckers.push(lycoris::lokr(tensors, target, &scale_of)?);
                return Ok(());
            }
        };
        match magnitudes {
            Some(magnitudes) => bound.doras.push(Dora::new(pair, magnitudes, target)?),
            None => bound.parts.pairs.push(pair),
        }
        Ok(())
    }
}

/// `has_bias` is the configuration's `lora_bias`.
fn lora<'a>(
    tensors: &LayerTensors<'a>,
    &(layer, rows): &Target<'a>,
    scale_of: lycoris::ScaleOf,
    has_bias: Option<bool>,
    origin: Origin,
) -> Result<LoraPair<'a>> {
    let stem = tensors.stem;
    let (down_key, down) =
        tensors.get(Role::Down).ok_or_else(|| invalid!("{stem} has no lora_A (down)"))?;
    let (up_key, up) =
        tensors.get(Role::Up).ok_or_else(|| invalid!("{stem} has no lora_B (up)"))?;
    let inputs = &layer.1.spec.shape[1..];
    let outputs = rows.total;
    let rank = down.shape.first().copied().unwrap_or(0);
    require!(
        rank > 0 && down.shape[1..] == *inputs,
        "{down_key} has shape {:?}, but its layer needs a rank and then {inputs:?}",
        down.shape
    );
    // A convolution over patches has a B of 1 × 1 filters.
    let shape = up.shape;
    let fits = shape.starts_with(&[outputs, rank]) && shape[2..].iter().all(|&axis| axis == 1);
    require!(fits, "{up_key} has shape {shape:?}, but its layer needs [{outputs}, {rank}]");
    let scale = scale_of(Some(rank))?;
    let up = TensorSource::new(up_key, up)?.starting_at(rows.first * rank);

    let bias = tensors.get(Role::Bias);
    let has_needed_bias = bias.is_some() || has_bias != Some(true) || origin == Origin::File;
    require!(has_needed_bias, "lora_bias is true, but {stem} has no lora_B.bias");
    let bias = bias.map(|(key, bias)| {
        require!(has_bias != Some(false), "lora_bias is false, but there is {key}");
        require!(
            bias.shape == [outputs],
            "{key} has shape {:?}, but its layer needs [{outputs}]",
            bias.shape
        );
        Ok(TensorSource::new(key, bias)?.starting_at(rows.first))
    });
    let down = TensorSource::new(down_key, down)?;
    Ok(LoraPair { layer, rank, scale, down, up, bias: bias.transpose()? })
}
