//! The sigmas that a sample passes through, from 1 (noise) to 0 (picture).

use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::Config;
use crate::error::{Result, require};
use crate::rollout::request::Solver;

/// Timesteps run from 0 to this.
pub const TIMESTEP_SCALE: f32 = 1000.0;

/// `scheduler_config.json`, of diffusers' flow-matching Euler or of its UniPC.
#[derive(Deserialize)]
pub struct Scheduler {
    #[serde(rename = "_class_name")]
    class: Class,
    shift: Option<f64>,
    flow_shift: Option<f64>,
    #[serde(default)]
    use_dynamic_shifting: bool,
    base_shift: Option<f64>,
    max_shift: Option<f64>,
    base_image_seq_len: Option<f64>,
    max_image_seq_len: Option<f64>,
    shift_terminal: Option<f32>,
    #[serde(flatten)]
    rest: serde_json::Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Class {
    #[serde(rename = "FlowMatchEulerDiscreteScheduler")]
    Euler,
    #[serde(rename = "UniPCMultistepScheduler")]
    Unipc,
}

impl Config for Scheduler {
    fn check(&self) -> Result<()> {
        const UNSUPPORTED: [&str; 7] = [
            "invert_sigmas",
            "use_karras_sigmas",
            "use_exponential_sigmas",
            "use_beta_sigmas",
            "stochastic_sampling",
            "thresholding",
            "solver_p",
        ];
        for name in UNSUPPORTED {
            let is_off = self.rest.get(name).is_none_or(|value| value.is_null() || value == false);
            require!(is_off, "{name} is not supported");
        }
        let only = json!({
            "num_train_timesteps": 1000, "time_shift_type": "exponential", "use_flow_sigmas": true,
            "prediction_type": "flow_prediction", "solver_order": 2, "solver_type": "bh2", "predict_x0": true,
            "lower_order_final": true, "final_sigmas_type": "zero", "disable_corrector": [],
        });
        for (name, value) in only.as_object().into_iter().flatten() {
            require!(self.rest.get(name).is_none_or(|own| own == value), "{name} must be {value}");
        }
        Ok(())
    }
}

/// Where a family's pipeline puts the steps, before they are shifted.
#[derive(Clone, Copy, PartialEq)]
pub enum Grid {
    /// Down to a minimum that has been shifted already, and is shifted again.
    Sd3,
    /// From 1 to 1/steps.
    Flux,
    /// The same, with a shift that follows the steps too.
    Flux2,
    /// From 1 towards 0.001, which it stops a step short of.
    Wan,
}

pub struct Schedule {
    grid: Grid,
    scheduler: Scheduler,
}

impl Schedule {
    pub fn new(grid: Grid, scheduler: Scheduler) -> Result<Self> {
        let is_flux = matches!(grid, Grid::Flux | Grid::Flux2);
        require!(
            is_flux || !scheduler.use_dynamic_shifting,
            "the scheduler's use_dynamic_shifting is not supported for this family"
        );
        require!(
            is_flux || scheduler.shift_terminal.is_none(),
            "the scheduler's shift_terminal is not supported for this family"
        );
        let (class, name) = match grid {
            Grid::Wan => (Class::Unipc, "UniPCMultistepScheduler"),
            _ => (Class::Euler, "FlowMatchEulerDiscreteScheduler"),
        };
        require!(
            scheduler.class == class,
            "this family's scheduler_config.json must be a {name}'s; a request can still choose another solver"
        );
        Ok(Self { grid, scheduler })
    }

    pub fn solver(&self) -> Solver {
        if self.scheduler.class == Class::Unipc { Solver::Unipc } else { Solver::Euler }
    }

    /// The checkpoint's shift for a latent of this many tokens.
    pub fn shift(&self, tokens: usize, steps: usize) -> f64 {
        let (own, tokens) = (&self.scheduler, tokens as f64);
        if !own.use_dynamic_shifting {
            return if own.class == Class::Unipc { own.flow_shift } else { own.shift }
                .unwrap_or(1.0);
        }
        libm::exp(if self.grid == Grid::Flux2 {
            // Fitted by its makers at 200 steps and at 10.
            let (many, few) =
                (1.6927e-4 * tokens + 0.456_666_66, 8.738_095_24e-5 * tokens + 1.898_333_33);
            if tokens > 4300.0 {
                many
            } else {
                many + (steps as f64 - 200.0) * (many - few) / 190.0
            }
        } else {
            let (least, most) = (own.base_shift.unwrap_or(0.5), own.max_shift.unwrap_or(1.15));
            let (shortest, longest) =
                (own.base_image_seq_len.unwrap_or(256.0), own.max_image_seq_len.unwrap_or(4096.0));
            least + (most - least) * (tokens - shortest) / (longest - shortest)
        })
    }

    /// The `steps + 1` sigmas, each computed in the precision that diffusers computes it in.
    pub fn sigmas(&self, steps: usize, shift: f64) -> Vec<f64> {
        let grid = |least: f64, gaps: usize| {
            (0..steps).map(move |step| 1.0 - (1.0 - least) * step as f64 / gaps.max(1) as f64)
        };
        let shifted = |t: f64| shift * t / (1.0 + (shift - 1.0) * t);
        let single = |t: f32| shift as f32 * t / (1.0 + (shift - 1.0) as f32 * t);
        let mut sigmas: Vec<f64> = match self.grid {
            Grid::Sd3 => {
                grid(single(TIMESTEP_SCALE.recip()).into(), steps - 1).map(shifted).collect()
            }
            Grid::Wan => grid(1e-3, steps).map(shifted).collect(),
            Grid::Flux | Grid::Flux2 => {
                let dynamic = |t: f32| shift as f32 / (shift as f32 + (t.recip() - 1.0));
                let is_dynamic = self.scheduler.use_dynamic_shifting;
                let sigma = |t: f64| if is_dynamic { dynamic(t as f32) } else { single(t as f32) };
                let mut sigmas: Vec<f32> =
                    grid((steps as f64).recip(), steps - 1).map(sigma).collect();
                if let Some(end) = self.scheduler.shift_terminal.filter(|_| steps > 1) {
                    let stretch = (1.0 - sigmas[steps - 1]) / (1.0 - end);
                    sigmas.iter_mut().for_each(|sigma| *sigma = 1.0 - (1.0 - *sigma) / stretch);
                }
                sigmas.into_iter().map(f64::from).collect()
            }
        };
        sigmas[0] = 1.0;
        sigmas.push(0.0);
        sigmas
    }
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
            let scheduler =
                serde_json::from_str(r#"{"_class_name": "FlowMatchEulerDiscreteScheduler"}"#);
            let ours = super::Schedule::new(super::Grid::Sd3, scheduler.unwrap())
                .unwrap()
                .sigmas(steps, shift);
            assert_eq!(
                ours.iter().map(|&sigma| sigma as f32).collect::<Vec<_>>(),
                sigmas,
                "{steps} steps at shift {shift}"
            );
        }
    }
}
