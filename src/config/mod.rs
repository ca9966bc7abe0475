//! Gathers the options' values from flags, variables and files, and resolves them once, by an
//! ordered list of steps that each declare what they read and set.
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
mod resolved;
pub(crate) mod sglang;
mod steps;

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::error::{Result, invalid, require};
use crate::options::table::{self, Group, Spec};
pub use draft::Draft;
pub use resolved::Config;
pub(crate) use resolved::{Input, Origin};
use steps::{STEPS, STEPS_WITHOUT_MODEL};

/// Values of `model` that let the other options be checked without a model.
const PLACEHOLDERS: [&str; 2] = ["dummy", "none"];

type Replacement = Box<dyn FnOnce(&mut Draft) -> Result<()>>;

/// Gathers the raw input. Whatever the order of the calls, `set` wins over the environment, and
/// the environment over a file.
#[derive(Default)]
pub struct Resolver {
    inputs: Vec<Input>,
    /// Keys of a file that are not options, each with the reason.
    unknown_keys: Vec<String>,
    /// Warnings about options of SGLang's that were dropped.
    warnings: Vec<String>,
    replacements: BTreeMap<&'static str, Replacement>,
}

impl Resolver {
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives an option as a flag would. `name` is spelled as in a file.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if self.is_dropped(name, &value.into())? {
            return Ok(());
        }
        let spec = Self::find(name).ok_or_else(|| invalid!("{}", table::unknown(name)))?;
        self.add(spec, value.into(), Origin::Flag)
    }

    /// Reads the variables `ROLLFLOW_NAME`. An empty one counts as unset.
    pub fn read_environment(&mut self) -> Result<()> {
        for (variable, value) in std::env::vars_os().filter(|(_, value)| !value.is_empty()) {
            let Some(variable) = variable.to_str() else { continue };
            let Some(name) = variable.strip_prefix("ROLLFLOW_").map(str::to_lowercase) else {
                continue;
            };
            let text = value.to_str().ok_or_else(|| invalid!("{variable} is not UTF-8"))?;
            // Kubernetes sets these for a service that is called rollflow.
            let is_injected = text.starts_with("tcp://")
                || name.starts_with("port_")
                || name.starts_with("service_");
            let is_option = !is_injected && name != "config";
            if is_option && !self.take(&name, text.into(), variable, Origin::Environment)? {
                // Other programs may share the prefix, so only a near miss is reported.
                let hint = table::hint(&name).map(|hint| format!("{variable}: {hint}"));
                self.unknown_keys.extend(hint);
            }
        }
        Ok(())
    }

    /// Reads a TOML or JSON file.
    pub fn read_file(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let place = path.as_ref().display().to_string();
        self.take_all(file::read(path.as_ref())?, &place, Origin::File)
    }

    /// A launcher's keywords win as flags do, but an unknown one is treated as in a file.
    pub(crate) fn read_keywords(&mut self, keywords: &Map<String, Value>) -> Result<()> {
        self.take_all(keywords.clone(), "the keywords", |_| Origin::Keyword)
    }

    fn take_all(
        &mut self,
        entries: impl IntoIterator<Item = (String, Value)>,
        place: &str,
        origin: fn(String) -> Origin,
    ) -> Result<()> {
        for (key, value) in entries {
            if !self.take(&key, value, place, origin)? {
                self.unknown_keys.push(format!("{place}: {}", table::unknown(&key)));
            }
        }
        Ok(())
    }

    /// Returns false if the name means nothing to us.
    fn take(
        &mut self,
        name: &str,
        value: Value,
        place: &str,
        origin: fn(String) -> Origin,
    ) -> Result<bool> {
        if self.is_dropped(name, &value).map_err(|error| error.within(place))? {
            return Ok(true);
        }
        match Self::find(name) {
            Some(spec) => self.add(spec, value, origin(place.to_owned())).map(|()| true),
            None => Ok(false),
        }
    }

    /// Runs `run` in the place of the step called `step`. It may read and set only what that step
    /// does.
    pub fn replace(
        &mut self,
        step: &str,
        run: impl FnOnce(&mut Draft) -> Result<()> + 'static,
    ) -> Result<()> {
        let names = STEPS.each_ref().map(|known| known.name);
        let name = names.iter().find(|name| **name == step);
        let name = name
            .ok_or_else(|| invalid!("there is no step `{step}`; they are {}", names.join(", ")))?;
        self.replacements.insert(name, Box::new(run));
        Ok(())
    }

    /// Runs the steps. Steps that need a model fetch its configuration, but no weights.
    pub fn resolve(mut self) -> Result<Config> {
        let mut config = self.unresolved()?;
        config.steps = if config.is_placeholder() { &STEPS[..STEPS_WITHOUT_MODEL] } else { &STEPS };
        for step in config.steps {
            let run = self.replacements.remove(step.name).unwrap_or(Box::new(step.run));
            run(&mut Draft { config: &mut config, step })?;
        }
        Ok(config)
    }

    /// The input over the defaults, with no step run. Commands that load a model themselves need
    /// no more.
    pub(crate) fn unresolved(&self) -> Result<Config> {
        let mut config = Config::new(&self.inputs);
        if let Some(unknown_key) = self.unknown_keys.first() {
            require!(config.value("strict_config") != true, "{unknown_key}");
        }
        let ignored = self.unknown_keys.iter().map(|key| format!("ignored in {key}"));
        config.warnings.extend(ignored.chain(self.warnings.iter().cloned()));
        Ok(config)
    }

    fn is_dropped(&mut self, name: &str, value: &Value) -> Result<bool> {
        // Launch lines name SGLang's kernels here, such as `fa3`. A typo of one of ours is an error.
        let is_typo = |given: &str| {
            let distance = |ours| strsim::damerau_levenshtein(&given.to_lowercase(), ours);
            ["cudnn", "rollflow"].into_iter().any(|ours| distance(ours) <= 2)
        };
        if let Some(spec) = Spec::find(name).filter(|_| name == "attention_backend")
            && let Err(wanted) = spec.kind.read(value)
            && !value.as_str().is_some_and(is_typo)
        {
            self.warnings.push(format!("`{name}` {value} has no effect; rollflow's is {wanted}"));
            return Ok(true);
        }
        // SGLang's way to turn chunks off. Their size changes no result.
        let is_unchunked = name == "chunked_prefill_size" && (*value == -1 || *value == "-1");
        self.warnings.extend(sglang::warning(name).filter(|_| !value.is_null()));
        Ok(is_unchunked || sglang::is_dropped(name, value)?)
    }

    fn find(name: &str) -> Option<&'static Spec> {
        Spec::find(name).filter(|spec| spec.group != Group::Derived)
    }

    fn add(&mut self, spec: &'static Spec, raw: Value, origin: Origin) -> Result<()> {
        let name = spec.name();
        let redacted = if spec.is_secret() { "what was given".to_owned() } else { raw.to_string() };
        let value = match name {
            "quantization" if !raw.is_null() && sglang::is_off(&raw) => Ok("none".into()),
            "transformer_path" if sglang::is_off(&raw) => Ok(Value::Null),
            _ => spec.kind.read(&raw),
        };
        let value = value
            .map_err(|wanted| invalid!("{name} must be {wanted}, not {redacted} ({origin})"))?;
        let conflicts =
            |input: &Input| input.name == name && input.origin == origin && input.value != value;
        let is_repeated = self.inputs.iter().any(conflicts);
        require!(!is_repeated, "{name} is given twice, with different values ({origin})");
        if !value.is_null() {
            self.inputs.push(Input { name, raw, value, origin });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Resolver;
    use crate::options::EngineOptions;

    #[test]
    fn a_server_with_no_options_has_the_librarys_defaults() {
        let mut resolver = Resolver::new();
        for step in ["hardware", "model", "parallelism", "kernels", "graphs"] {
            resolver.replace(step, |_| Ok(())).unwrap();
        }
        let resolved = resolver.resolve().unwrap().engine_options().unwrap();
        assert_eq!(format!("{resolved:?}"), format!("{:?}", EngineOptions::default()));
    }
}
