//! Options, resolved once by an ordered list of steps that each say what they read and set.
//!
//! ```
//! use rollflow::config::Resolver;
//!
//! let mut resolver = Resolver::new();
//! resolver.set("port", "0")?;
//! resolver.replace("memory", |draft| draft.set("memory_budget_bytes", "1GiB", "our quota"))?;
//! let config = resolver.resolve()?;
//! assert_eq!(config.get("memory_budget_bytes").as_deref(), Some("1073741824"));
//! # Ok::<(), rollflow::Error>(())
//! ```

mod draft;
mod file;
pub(crate) mod options;
mod resolved;
mod steps;
pub(crate) mod value;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::error::{Result, invalid, require};
pub use draft::Draft;
use options::{Group, OPTIONS, Spec};
pub use resolved::Config;
pub(crate) use resolved::{Input, Origin, ServerOptions};

type Replacement = Box<dyn FnOnce(&mut Draft) -> Result<()>>;

/// Gathers the raw input. Whatever the order of the calls, `set` wins over the environment, and
/// the environment over a file.
#[derive(Default)]
pub struct Resolver {
    inputs: Vec<Input>,
    /// Keys of a file that are not options, each with the reason.
    strays: Vec<String>,
    replacements: BTreeMap<&'static str, Replacement>,
}

impl Resolver {
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives an option as a flag would. `name` is spelled as in a file.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let spec = Self::find(name)?.ok_or_else(|| invalid!("{}", options::unknown(name)))?;
        self.add(spec, value.into(), Origin::Flag)
    }

    /// Reads `ROLLFLOW_NAME` for each option. An empty variable counts as unset.
    pub fn read_environment(&mut self) -> Result<()> {
        for spec in OPTIONS.iter().filter(|spec| spec.group != Group::Derived) {
            let variable = format!("ROLLFLOW_{}", spec.name().to_uppercase());
            if let Some(value) = std::env::var_os(&variable).filter(|value| !value.is_empty()) {
                let text = value.to_str().ok_or_else(|| invalid!("{variable} is not UTF-8"))?;
                self.add(spec, text.into(), Origin::Environment(variable))?;
            }
        }
        Ok(())
    }

    /// Reads a TOML or JSON file.
    pub fn read_file(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let name = path.as_ref().display().to_string();
        for (key, value) in file::read(path.as_ref())? {
            let asks_for_nothing =
                value.is_null() || value == false || value == "null" || value == "auto";
            if asks_for_nothing && options::lacking(&key).is_some() {
                continue;
            }
            match Self::find(&key).map_err(|error| error.within(&name))? {
                Some(spec) => self.add(spec, value, Origin::File(name.clone()))?,
                None => self.strays.push(format!("{name}: {}", options::unknown(&key))),
            }
        }
        Ok(())
    }

    /// Runs `run` in the place of the step called `step`. It may read and set only what that step
    /// does.
    pub fn replace(
        &mut self,
        step: &str,
        run: impl FnOnce(&mut Draft) -> Result<()> + 'static,
    ) -> Result<()> {
        let names = steps::in_order().map(|known| known.name);
        let name = names.iter().find(|name| **name == step);
        let name = name
            .ok_or_else(|| invalid!("there is no step `{step}`; they are {}", names.join(", ")))?;
        self.replacements.insert(name, Box::new(run));
        Ok(())
    }

    /// Runs the steps. Those that need a model fetch its configuration, but no weights.
    pub fn resolve(mut self) -> Result<Config> {
        let mut config = self.unresolved()?;
        for step in steps::in_order() {
            if step.needs_model && config.is_placeholder() {
                break;
            }
            let run = self.replacements.remove(step.name).unwrap_or(Box::new(step.run));
            run(&mut Draft::new(&mut config, &step))?;
            config.steps.push(step);
        }
        Ok(config)
    }

    /// The input over the defaults, with no step run. Commands that load a model themselves need
    /// no more.
    pub(crate) fn unresolved(&self) -> Result<Config> {
        let mut config = Config::new(&self.inputs);
        if let Some(stray) = self.strays.first() {
            require!(config.value("strict_config") != true, "{stray}");
        }
        config.warnings.extend(self.strays.iter().map(|stray| format!("{stray}; it is ignored")));
        Ok(config)
    }

    fn find(name: &str) -> Result<Option<&'static Spec>> {
        match options::lacking(name) {
            Some(why) => Err(invalid!("`{name}` is refused: {why}")),
            None => Ok(Spec::find(name).filter(|spec| spec.group != Group::Derived)),
        }
    }

    fn add(&mut self, spec: &'static Spec, raw: Value, origin: Origin) -> Result<()> {
        let name = spec.name();
        let shown = if spec.is_secret() { "what was given".to_owned() } else { raw.to_string() };
        let value = spec.kind.read(&raw);
        let value =
            value.map_err(|wanted| invalid!("{name} must be {wanted}, not {shown} ({origin})"))?;
        let is_rival =
            |input: &Input| input.name == name && input.origin == origin && input.value != value;
        require!(
            !self.inputs.iter().any(is_rival),
            "{name} is given twice, with different values ({origin})"
        );
        if !value.is_null() {
            self.inputs.push(Input { name, raw, value, origin });
        }
        Ok(())
    }
}
