//! `scheduler_config.json`, of diffusers' flow-matching Euler or of its UniPC.

use serde::Deserialize;

use crate::checkpoint::{Class, Config};
use crate::error::{Result, require};

/// Pipelines read the keys of dynamic shifting from any scheduler, with defaults of their own.
const SCHEDULER: Class = Class {
    settings: r#"{
        "use_dynamic_shifting": false, "time_shift_type": "exponential", "base_shift": 0.5,
        "max_shift": null, "base_image_seq_len": 256, "max_image_seq_len": 4096,
        "shift_terminal": null, "use_karras_sigmas": false, "use_exponential_sigmas": false,
        "sigma_min": null, "sigma_max": null, "use_flow_sigmas": false
    }"#,
    only: r#"{"num_train_timesteps": 1000, "use_beta_sigmas": false}"#,
    ..Class::EMPTY
};

pub const EULER: Class = Class {
    name: "FlowMatchEulerDiscreteScheduler",
    base: Some(&SCHEDULER),
    settings: r#"{"shift": 1.0, "max_shift": 1.15}"#,
    only: r#"{"invert_sigmas": false, "stochastic_sampling": false}"#,
    ..Class::EMPTY
};

pub const UNIPC: Class = Class {
    name: "UniPCMultistepScheduler",
    base: Some(&SCHEDULER),
    settings: r#"{"flow_shift": 1.0, "prediction_type": "epsilon"}"#,
    only: r#"{
        "use_flow_sigmas": true, "prediction_type": "flow_prediction", "solver_order": 2,
        "solver_type": "bh2", "solver_p": null, "predict_x0": true, "lower_order_final": true,
        "final_sigmas_type": "zero", "disable_corrector": [], "thresholding": false,
        "use_karras_sigmas": false, "use_exponential_sigmas": false
    }"#,
    ..Class::EMPTY
};

#[derive(Deserialize)]
pub struct Scheduler {
    #[serde(rename = "_class_name")]
    class: String,
    #[serde(alias = "flow_shift")]
    pub(super) shift: f64,
    pub(super) use_dynamic_shifting: bool,
    pub(super) time_shift_type: TimeShift,
    pub(super) base_shift: Option<f64>,
    pub(super) max_shift: Option<f64>,
    pub(super) base_image_seq_len: f64,
    pub(super) max_image_seq_len: f64,
    shift_terminal: Option<f64>,
    pub(super) use_karras_sigmas: bool,
    pub(super) use_exponential_sigmas: bool,
    pub(super) sigma_min: Option<f64>,
    pub(super) sigma_max: Option<f64>,
    pub(super) use_flow_sigmas: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum TimeShift {
    Exponential,
    Linear,
}

impl Scheduler {
    pub(super) fn is_unipc(&self) -> bool {
        self.class == UNIPC.name
    }

    /// The sigma that the last step is stretched to start from. To diffusers, 0 means none.
    pub(super) fn terminal(&self) -> Option<f64> {
        self.shift_terminal.filter(|&sigma| sigma != 0.0)
    }

    pub(super) fn is_respaced(&self) -> bool {
        self.use_karras_sigmas || self.use_exponential_sigmas
    }
}

impl Config for Scheduler {
    fn check(&self) -> Result<()> {
        let key = if self.is_unipc() { "flow_shift" } else { "shift" };
        require!(self.use_dynamic_shifting || self.shift > 0.0, "{key} must be above 0");
        require!(
            !self.use_dynamic_shifting || self.base_image_seq_len != self.max_image_seq_len,
            "base_image_seq_len and max_image_seq_len must differ"
        );
        let terminal = self.terminal().unwrap_or(0.0);
        require!((0.0..1.0).contains(&terminal), "shift_terminal must be from 0 to below 1");
        let uses_both = self.use_karras_sigmas && self.use_exponential_sigmas;
        require!(!uses_both, "only one of use_karras_sigmas and use_exponential_sigmas can be on");
        let min = self.sigma_min.unwrap_or(1e-9);
        let max = self.sigma_max.unwrap_or(1.0);
        let is_ordered = !self.is_respaced() || (0.0 < min && min < max && max <= 1.0);
        require!(is_ordered, "sigma_min and sigma_max must rise from above 0 to at most 1");
        Ok(())
    }
}
