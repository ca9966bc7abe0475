//! The two kinds of model: a diffusion pipeline and a language model.

use std::sync::Arc;

use serde_json::Value;

use super::{LanguageModel, Pipeline, Selection, index, llm};
use crate::checkpoint::Checkpoint;
use crate::error::{Result, invalid, require};
use crate::lora::KeyMap;
use crate::weights::{LANGUAGE_MODEL, Plan};

#[derive(Clone)]
pub enum Model {
    Diffusion(Arc<Pipeline>),
    Language(Arc<LanguageModel>),
}

impl Model {
    /// Reads the checkpoint's configurations and tokenizers, and declares its weights in `plan`.
    pub fn build(checkpoint: &Checkpoint, selection: &Selection, plan: &mut Plan) -> Result<Self> {
        let file = |name| checkpoint.optional_json::<Option<Value>>(name).map(Option::flatten);
        if file(index::INDEX_FILE)?.is_some() {
            return Ok(Self::Diffusion(index::build(checkpoint, selection, plan)?.into()));
        }
        let config = file("config.json")?
            .ok_or_else(|| checkpoint.missing("model_index.json or config.json"))?;
        if let Selection::Named(names) = selection {
            let is_whole = names == &[LANGUAGE_MODEL];
            require!(is_whole, "a language model has no components to choose among");
        }
        if let Some(name) = checkpoint.replaced_components().find(|&name| name != LANGUAGE_MODEL) {
            return Err(invalid!(
                "a path is given for `{name}`, but a language model's only component is {LANGUAGE_MODEL}"
            ));
        }
        Ok(Self::Language(LanguageModel::build(checkpoint, &config, plan)?.into()))
    }

    pub fn pipeline(&self) -> Result<&Arc<Pipeline>> {
        let Self::Diffusion(pipeline) = self else {
            return Err(invalid!("the model is a language model, and makes only text"));
        };
        Ok(pipeline)
    }

    pub fn language(&self) -> Result<&Arc<LanguageModel>> {
        let Self::Language(language) = self else {
            return Err(invalid!("the model is a diffusion model, and makes no text"));
        };
        Ok(language)
    }

    pub fn architecture(&self) -> &str {
        match self {
            Self::Diffusion(pipeline) => &pipeline.architecture,
            Self::Language(language) => &language.architecture,
        }
    }

    pub fn key_map(&self) -> KeyMap {
        self.pipeline().map_or(llm::KEY_MAP, |pipeline| pipeline.key_map)
    }
}
