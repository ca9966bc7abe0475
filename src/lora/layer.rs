//! An adapter's tensors for one layer, whatever its method.

use std::collections::BTreeMap;

use half::{bf16, f16};
use safetensors::Dtype;

use super::keys::Role;
use crate::checkpoint::Stored;
use crate::error::{Result, invalid, require};
use crate::weights::TensorSource;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Lora,
    LoKr,
    LoHa,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lora => "LoRA",
            Self::LoKr => "LoKr",
            Self::LoHa => "LoHa",
        }
    }
}

pub struct LayerTensors<'a> {
    /// The part of their keys that names the layer.
    pub stem: &'a str,
    by_role: BTreeMap<Role, (&'a str, Stored<'a>)>,
}

impl<'a> LayerTensors<'a> {
    pub fn new(stem: &'a str) -> Self {
        Self { stem, by_role: BTreeMap::new() }
    }

    pub fn insert(&mut self, role: Role, key: &'a str, tensor: Stored<'a>) -> Result<()> {
        match self.by_role.insert(role, (key, tensor)) {
            Some((other, _)) => Err(invalid!("{other} and {key} are the same matrix")),
            None => Ok(()),
        }
    }

    /// A tensor with its key.
    pub fn get(&self, role: Role) -> Option<(&'a str, Stored<'a>)> {
        self.by_role.get(&role).copied()
    }

    pub fn method(&self) -> Result<Method> {
        let mut methods = self.by_role.keys().filter_map(|role| role.method());
        let first = methods.next().unwrap_or(Method::Lora);
        require!(
            methods.all(|method| method == first),
            "{} has the tensors of several methods",
            self.stem
        );
        Ok(first)
    }

    pub fn alpha(&self) -> Result<Option<f64>> {
        fn bytes<const N: usize>(tensor: Stored) -> Result<[u8; N]> {
            let mut bytes = [0; N];
            tensor.read(0, &mut bytes).map(|()| bytes)
        }
        let Some((key, tensor)) = self.get(Role::Alpha) else { return Ok(None) };
        require!(tensor.shape.iter().all(|&axis| axis == 1), "{key} must be one number");
        Ok(Some(match tensor.dtype {
            Dtype::F64 => f64::from_le_bytes(bytes(tensor)?),
            Dtype::F32 => f32::from_le_bytes(bytes(tensor)?).into(),
            Dtype::F16 => f16::from_le_bytes(bytes(tensor)?).into(),
            Dtype::BF16 => bf16::from_le_bytes(bytes(tensor)?).into(),
            Dtype::F8_E4M3 | Dtype::F8_E5M2 => TensorSource::new(key, tensor)?.floats(1)?[0].into(),
            Dtype::I64 => i64::from_le_bytes(bytes(tensor)?) as f64,
            Dtype::I32 => i32::from_le_bytes(bytes(tensor)?).into(),
            other => return Err(invalid!("{key} has the unsupported type {other}")),
        }))
    }
}
