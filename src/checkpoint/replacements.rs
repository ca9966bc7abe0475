//! Which files a component's weights and configuration come from, when they are not the checkpoint's.

use super::contents::{self, LANGUAGE_MODEL, Part};
use super::{Checkpoint, Class, Shards, Source, WeightPath, gguf};
use crate::error::{Result, invalid};

pub struct Replacement<'c> {
    pub shards: Shards,
    pub path: &'c WeightPath<'c>,
}

impl<'a> Checkpoint<'a> {
    /// A language model's GGUF describes itself. Any other file has only weights, so as in diffusers
    /// the rest comes from the repository of the model that it belongs to.
    pub(super) fn of_file(file: WeightPath<'a>) -> Result<Self> {
        let report = file.root.report;
        let shards = file
            .file()?
            .ok_or_else(|| file.root.missing(file.within.as_deref().unwrap_or_default()))?;
        let tensors = shards.tensors()?;
        let parts = contents::parts(&tensors);
        let open = || match (parts.iter().find(|part| part.is_denoiser()), shards.gguf()) {
            (Some(denoiser), _) => Self::of_folder(denoiser.base_model(&tensors)?, None, report),
            (None, Some(gguf)) if parts[0].name() == LANGUAGE_MODEL => {
                let files = gguf::language_model_files(gguf, &tensors)?;
                Ok(Self::new(&file.given, Source::Described(files), report))
            }
            _ => Err(invalid!(
                "it holds {}, but a model is a folder, a file with a denoiser or a language model's GGUF; \
                 give a component with --component-path, and an adapter with --lora",
                Vec::from_iter(parts.iter().map(Part::name)).join(", ")
            )),
        };
        let base = contents::refuse_adapter(&tensors)
            .and_then(|()| open())
            .map_err(|error| error.within(&file.given))?;
        Ok(Self { file: Some(file.into()), ..base })
    }

    /// Takes pairs of a component's name and a path. Nothing is fetched until a component is loaded.
    pub fn replace_components(&mut self, paths: &[(String, String)]) -> Result<()> {
        for (component, path) in paths {
            let path = WeightPath::new(path, None, self.report)
                .map_err(|error| error.within(format!("the path for {component}")))?;
            self.replaced.insert(component.clone(), path);
        }
        Ok(())
    }

    pub fn replaced_components(&self) -> impl Iterator<Item = &str> {
        self.replaced.keys().map(String::as_str)
    }

    /// The folder that has a component's `config.json`. A folder that stands in may bring its own.
    pub fn config_folder(&self, component: &str) -> Result<Self> {
        if let Some(path) = self.replaced.get(component)
            && path.file()?.is_none()
        {
            let folder = path.folder_for(component)?;
            if folder.find("config.json")?.is_some() {
                return Ok(folder);
            }
        }
        Ok(self.folder(component))
    }

    /// What stands in for a component's weights, downloaded if need be. `component` is its folder.
    pub fn replacement(
        &self,
        component: &str,
        stem: &str,
        class: &Class,
    ) -> Result<Option<Replacement<'_>>> {
        if let Some(path) = self.replaced.get(component) {
            let shards = match path.file()? {
                Some(file) => file,
                None => Shards::open(&path.folder_for(component)?, "", stem)?,
            };
            return Ok(Some(Replacement { shards, path }));
        }
        let Some(path) = self.file.as_deref() else { return Ok(None) };
        let Some(shards) = path.file()? else { return Ok(None) };
        let holds =
            contents::parts(&shards.tensors()?).iter().any(|part| part.suits(component, class));
        Ok(holds.then_some(Replacement { shards, path }))
    }
}
