//! A step's view of the options.

use serde::de::DeserializeOwned;

use super::resolved::{Config, Origin, Setting, as_typed};
use super::steps::Step;
use crate::error::{Result, from_json, invalid, require};
use crate::options::EngineOptions;
use crate::options::table::Spec;

/// The options so far, of which a step may touch only those that it declares.
pub struct Draft<'a> {
    pub(super) config: &'a mut Config,
    pub(super) step: &'a Step,
}

impl Draft<'_> {
    /// The option as it would be typed, or `None` if it is unset.
    pub fn get(&self, name: &str) -> Result<Option<String>> {
        self.setting(name).map(|setting| as_typed(&setting.value))
    }

    /// Sets an option. `why` is shown by `rollflow config` and `/server_info`.
    pub fn set(&mut self, name: &str, value: impl ToString, why: &str) -> Result<()> {
        let Step { name: step, sets, .. } = *self.step;
        let spec = Spec::find(name).filter(|_| sets.contains(&name));
        let spec =
            spec.ok_or_else(|| invalid!("step `{step}` may set only {sets:?}, not `{name}`"))?;
        let value = spec.kind.read(&value.to_string().into());
        let value = value.map_err(|wanted| invalid!("step `{step}` must make {name} {wanted}"))?;
        if *self.config.value(name) != value {
            let origin = Origin::Step { step, why: why.to_owned() };
            self.config.settings.insert(spec.name(), Setting { value, origin });
        }
        Ok(())
    }

    pub fn warn(&mut self, warning: &str) {
        self.config.warnings.push(warning.to_owned());
    }

    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        from_json(self.setting(name)?.value.clone())
    }

    /// Only for a step that declares [`Reads::EngineOptions`](super::steps::Reads).
    pub(super) fn engine_options(&self) -> Result<EngineOptions> {
        let values =
            Spec::of_engine().map(|spec| Ok((spec.name().into(), self.read(spec.name())?)));
        EngineOptions::from_values(values.collect::<Result<_>>()?)
    }

    fn setting(&self, name: &str) -> Result<&Setting> {
        let Step { name: step, reads, sets, .. } = self.step;
        let reads = reads.names();
        let is_declared = reads.contains(&name) || sets.contains(&name);
        require!(is_declared, "step `{step}` may read only {reads:?}, not `{name}`");
        Ok(&self.config.settings[name])
    }
}
