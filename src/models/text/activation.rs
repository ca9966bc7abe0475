//! transformers' names for activations.

use rollflow_kernels::Activation;
use serde::Deserialize;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HiddenAct {
    Relu,
    #[serde(alias = "swish")]
    Silu,
    #[serde(alias = "gelu_python")]
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_fast")]
    GeluNew,
    QuickGelu,
}

impl From<HiddenAct> for Activation {
    fn from(name: HiddenAct) -> Self {
        match name {
            HiddenAct::Relu => Self::Relu,
            HiddenAct::Silu => Self::Silu,
            HiddenAct::Gelu => Self::Gelu,
            HiddenAct::GeluNew => Self::GeluTanh,
            HiddenAct::QuickGelu => Self::QuickGelu,
        }
    }
}
