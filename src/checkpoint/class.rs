//! Reading a configuration as its class in diffusers or transformers reads it.

use serde_json::{Map, Value};

use crate::error::{Result, from_json, require};
use crate::files;

pub type Keys = Map<String, Value>;

/// The keys of a reference class that bear on a result. Each group is a JSON object.
///
/// Any other key is ignored, as the reference ignores the unused keys of published files.
/// `tools/records/sweep` finds keys that the reference does read.
pub struct Class {
    pub name: &'static str,
    /// A class whose keys this one has too, unless it gives them other values.
    pub base: Option<&'static Class>,
    /// The keys that decide the tensors' names and shapes, with their defaults.
    pub shapes: &'static str,
    /// The other keys that are read, with their defaults.
    pub settings: &'static str,
    /// The keys of which one value is supported. It is the default unless `settings` has another.
    pub only: &'static str,
    /// Other names for keys, which win over the usual ones.
    pub aliases: &'static [(&'static str, &'static str)],
    /// The key under which a larger model's configuration may hold this one.
    pub nested_in: Option<&'static str>,
    /// Rewrites resolved keys so that two spellings of one model can be compared.
    pub canonicalize: fn(&mut Keys),
}

impl Class {
    pub const EMPTY: Self = Self {
        name: "",
        base: None,
        shapes: "{}",
        settings: "{}",
        only: "{}",
        aliases: &[],
        nested_in: None,
        canonicalize: |_| {},
    };

    pub const DIFFUSERS_MODEL: Self = Self::EMPTY;

    pub const TRANSFORMERS_MODEL: Self = Self {
        only: r#"{
            "transformers_weights": null, "per_layer_config": null,
            "is_causal": true
        }"#,
        ..Self::EMPTY
    };

    fn group(&self, choose: fn(&Self) -> &'static str) -> Result<Keys> {
        let mut keys = self.base.map_or(Ok(Keys::new()), |base| base.group(choose))?;
        keys.extend(from_json::<Keys>(files::parse_json(choose(self))?)?);
        Ok(keys)
    }

    /// The keys to name in an error about a tensor's shape.
    pub fn shape_keys(&self) -> Vec<String> {
        let keys = self.group(|class| class.shapes).unwrap_or_default();
        let aliases = self.aliases.iter().map(|(alias, _)| (*alias).to_owned());
        keys.into_iter().map(|(key, _)| key).chain(aliases).collect()
    }

    pub fn defaults(&self) -> Result<Keys> {
        let mut keys = self.group(|class| class.shapes)?;
        keys.extend(self.group(|class| class.settings)?);
        Ok(keys)
    }

    /// Every key that is read, with its given value or else its default, and `_class_name`.
    pub fn resolve(&self, mut given: Keys) -> Result<Keys> {
        if let Some(Value::Object(nested)) = self.nested_in.and_then(|key| given.remove(key)) {
            // These two concern the weights, which belong to the larger model.
            given.retain(|key, _| key == "quantization_config" || key == "transformers_weights");
            given.extend(nested);
        }
        if let Some(Value::Array(defaulted)) = given.remove("_use_default_values") {
            given.retain(|key, _| !defaulted.iter().any(|name| name == key));
        }
        for (alias, key) in self.aliases {
            if let Some(value) = given.remove(*alias) {
                given.insert((*key).to_owned(), value);
            }
        }
        // The scales are read with the weights.
        super::scales::block_size(&given)?;
        let mut keys = self.defaults()?;
        for (key, supported) in self.group(|class| class.only)? {
            let Some(value) = given.get(&key).or(keys.get(&key)) else { continue };
            let state = if given.contains_key(&key) { "is" } else { "is absent, which means" };
            require!(
                is_same(value, &supported),
                "{key} {state} {:.80}, which is not supported; it must be {supported}",
                value.to_string()
            );
        }
        for (key, value) in &mut keys {
            if let Some(given) = given.remove(key) {
                *value = given;
            }
        }
        keys.insert("_class_name".to_owned(), self.name.into());
        Ok(keys)
    }

    /// Requires two resolved configurations to describe one model. A `null` stands for a value that
    /// follows from other keys, so it is not compared.
    pub fn check_alike(&self, first: &Keys, second: &Keys) -> Result<()> {
        let [first, second] = [first, second].map(|keys| {
            let mut keys = keys.clone();
            std::iter::successors(Some(self), |class| class.base)
                .for_each(|class| (class.canonicalize)(&mut keys));
            keys
        });
        for (key, value) in first.iter().filter(|(_, value)| !value.is_null()) {
            let other = second.get(key).unwrap_or_default();
            require!(other.is_null() || is_same(value, other), "{key} is {other}, not {value}");
        }
        Ok(())
    }
}

/// Python takes 1000.0 for 1000, and `None` for off.
fn is_same(value: &Value, supported: &Value) -> bool {
    match (value, supported) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| is_same(a, b))
        }
        (Value::Null, Value::Bool(false)) => true,
        _ => value == supported,
    }
}
