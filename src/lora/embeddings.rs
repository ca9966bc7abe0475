//! The copies of a language model's head and embeddings that PEFT saves beside an adapter's pairs.

use super::BaseModel;
use crate::checkpoint::Stored;
use crate::error::{Result, require};
use crate::weights::{Catalog, EMBED_TOKENS, LANGUAGE_MODEL, LM_HEAD, TensorSource};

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
        let shards = entry.component.open(&base.checkpoint()?)?;
        let sources = catalog.sources(entry.component, &shards)?;
        let (name, copy) = (&entry.name, TensorSource::new(self.key, self.tensor)?);
        let original = sources.iter().find(|(index, ..)| *index == self.parameter);
        let is_same = match original.filter(|_| self.tensor.shape == entry.spec.shape) {
            Some((.., original)) => copy.is_cast_of(original, entry.spec.elements())?,
            None => false,
        };
        require!(
            is_same,
            "{} differs from the model's {name}, and a trained or resized embedding \
             (save_embedding_layers, modules_to_save) is not supported; merge the adapter into the model",
            self.key
        );
        shards.check_unchanged()
    }
}
