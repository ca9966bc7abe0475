//! The copies of a language model's head and embeddings that PEFT saves beside an adapter's pairs.

use crate::checkpoint::{Checkpoint, Shards, Stored};
use crate::error::{Result, invalid, require};
use crate::progress::SILENT;
use crate::weights::{Catalog, EMBED_TOKENS, LANGUAGE_MODEL, LM_HEAD, TensorSource};

/// Where the model's weights were loaded from.
#[derive(Clone)]
pub struct BaseModel {
    pub name: String,
    pub revision: Option<String>,
}

pub struct SavedEmbedding<'a> {
    pub key: &'a str,
    tensor: Stored<'a>,
    /// The handle of the parameter that PEFT would overwrite with it.
    pub parameter: usize,
}

impl<'a> SavedEmbedding<'a> {
    pub fn find(catalog: &Catalog, key: &'a str, tensor: Stored<'a>) -> Option<Self> {
        let component = catalog.component(LANGUAGE_MODEL).ok()?;
        let name = key.replacen("base_model.model.", "", 1).replacen(".base_layer.", ".", 1);
        let name = name.strip_prefix(&format!("{LANGUAGE_MODEL}.")).unwrap_or(&name);
        if ![LM_HEAD, EMBED_TOKENS].contains(&name) {
            return None;
        }
        // A tied model's head is its embedding.
        let parameter = catalog.find(component, name).or(catalog.find(component, EMBED_TOKENS))?;
        Some(Self { key, tensor, parameter })
    }

    /// An adapter never changes the base weights, so the copy has to equal the checkpoint's.
    pub fn check_equals(&self, base: &BaseModel, catalog: &Catalog) -> Result<()> {
        let entry = &catalog.entries[self.parameter];
        let checkpoint = Checkpoint::open(&base.name, base.revision.as_deref(), SILENT)?;
        let shards = Shards::open(&checkpoint, entry.component.folder(), entry.component.stem)?;
        let is_wanted = |name| (entry.component.published_name)(name).as_ref() == Some(&entry.name);
        let found = shards.tensors()?.into_iter().find(|(name, _)| is_wanted(name));
        let (name, original) =
            found.ok_or_else(|| invalid!("{} has no {}", base.name, entry.name))?;
        let copy = TensorSource::new(self.key, self.tensor)?;
        let elements = original.shape.iter().product();
        let is_same = self.tensor.shape == original.shape
            && copy.is_cast_of(&TensorSource::new(name, original)?, elements)?;
        require!(
            is_same,
            "{} differs from the model's {name}, and a trained or resized embedding \
             (save_embedding_layers, modules_to_save) is not supported; merge the adapter into the model",
            self.key
        );
        shards.check_unchanged()
    }
}
