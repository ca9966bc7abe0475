//! The sigmas that a sample passes through, from 1 (noise) to 0 (picture).

use serde::Deserialize;

use crate::checkpoint::Config;
use crate::error::{Result, require};

/// Timesteps run from 0 to this.
pub const TIMESTEP_SCALE: f32 = 1000.0;

/// diffusers' `FlowMatchEulerDiscreteScheduler` with a fixed shift.
#[derive(Deserialize)]
pub struct Scheduler {
    pub shift: f64,
    #[serde(flatten)]
    rest: serde_json::Map<String, serde_json::Value>,
}

impl Config for Scheduler {
    fn check(&self) -> Result<()> {
        const UNSUPPORTED: [&str; 7] = [
            "use_dynamic_shifting",
            "shift_terminal",
            "invert_sigmas",
            "use_karras_sigmas",
            "use_exponential_sigmas",
            "use_beta_sigmas",
            "stochastic_sampling",
        ];
        for name in UNSUPPORTED {
            let is_off = self.rest.get(name).is_none_or(|value| value.is_null() || value == false);
            require!(is_off, "{name} is not supported");
        }
        let class = self.rest.get("_class_name").unwrap_or_default();
        require!(class == "FlowMatchEulerDiscreteScheduler", "scheduler {class} is not supported");
        let scale = self.rest.get("num_train_timesteps");
        require!(scale.is_none_or(|scale| scale == 1000), "num_train_timesteps must be 1000");
        Ok(())
    }
}

/// SD3's `steps + 1` sigmas. As in diffusers, the grid ends at a minimum that has been shifted
/// already, and is then shifted again.
pub fn sd3(steps: usize, shift: f64) -> Vec<f32> {
    let least = TIMESTEP_SCALE.recip();
    let least = f64::from(shift as f32 * least / (1.0 + (shift - 1.0) as f32 * least));
    let grid = (0..steps).map(|step| 1.0 - (1.0 - least) * step as f64 / (steps - 1).max(1) as f64);
    grid.map(|t| (shift * t / (1.0 + (shift - 1.0) * t)) as f32).chain([0.0]).collect()
}

pub fn check(sigmas: &[f32]) -> Result<()> {
    require!(sigmas.len() >= 2, "sigmas needs at least two values: one for each step, then 0");
    require!(sigmas[0] <= 1.0, "sigmas must start at 1 or below, not at {}", sigmas[0]);
    for (index, pair) in sigmas.windows(2).enumerate() {
        require!(
            pair[1] < pair[0],
            "sigmas must fall, but sigmas[{}] = {} follows {}",
            index + 1,
            pair[1],
            pair[0]
        );
    }
    let last = sigmas[sigmas.len() - 1];
    require!(last == 0.0, "sigmas must end in 0, not in {last}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::testing;

    #[test]
    fn sigmas_are_those_of_diffusers() {
        let records: Vec<(usize, f64, Vec<f32>)> = testing::json("schedules.json");
        assert!(!records.is_empty());
        for (steps, shift, sigmas) in records {
            assert_eq!(super::sd3(steps, shift), sigmas, "{steps} steps at shift {shift}");
        }
    }
}
