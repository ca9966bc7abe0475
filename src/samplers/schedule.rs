//! The sigmas that a sample passes through, from 1 (noise) to 0 (image).

use serde::{Deserialize, Serialize};

use super::scheduler::{Scheduler, TimeShift};
use crate::error::{Result, require};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Solver {
    Euler,
    Dpm2,
    Unipc,
}

/// Timesteps run from 0 to this.
pub const TIMESTEP_SCALE: f32 = 1000.0;

/// Which diffusers pipeline drives the scheduler. Pipelines differ in the sigmas that they pass to
/// `set_timesteps`, and in how they compute `mu`. A new family takes the one that it behaves like.
#[derive(Clone, Copy, PartialEq)]
pub enum ScheduleKind {
    Sd3,
    Flux,
    Flux2,
    QwenImage,
    Wan,
}

/// Where the steps are before they are shifted.
#[derive(Clone, Copy, PartialEq)]
enum Grid {
    /// The pipeline's: from 1 to 1/steps.
    Even,
    /// Euler's own: from 1 to 0.001. A static shift moves that end, and then moves it again.
    Euler,
    /// UniPC's own: from 1 towards 0.001, which it stops a step short of.
    Unipc,
}

pub struct Schedule {
    kind: ScheduleKind,
    grid: Grid,
    scheduler: Scheduler,
    /// The checkpoint's own grid, for as many steps as it has.
    sample_sigmas: Vec<f64>,
}

impl Schedule {
    pub fn new(kind: ScheduleKind, scheduler: Scheduler) -> Result<Self> {
        require!(
            kind != ScheduleKind::Wan || !scheduler.use_dynamic_shifting,
            "use_dynamic_shifting is not supported for WAN, whose pipeline has no rule for the shift"
        );
        let grid = match kind {
            ScheduleKind::QwenImage => Grid::Even,
            ScheduleKind::Flux | ScheduleKind::Flux2 if !scheduler.use_flow_sigmas => Grid::Even,
            _ if scheduler.is_unipc() => Grid::Unipc,
            _ => Grid::Euler,
        };
        Ok(Self { kind, grid, scheduler, sample_sigmas: Vec::new() })
    }

    pub fn with_sample_sigmas(self, sample_sigmas: Vec<f64>) -> Result<Self> {
        let falls = sample_sigmas.is_sorted_by(|one, next| one > next);
        let is_in_range = sample_sigmas.iter().all(|&sigma| sigma > 0.0 && sigma <= 1.0);
        require!(falls && is_in_range, "sample_sigmas must fall, from at most 1 to above 0");
        Ok(Self { sample_sigmas, ..self })
    }

    pub fn solver(&self) -> Solver {
        if self.scheduler.is_unipc() { Solver::Unipc } else { Solver::Euler }
    }

    /// Whether the checkpoint's schedule is the one that a request gets by giving its shift.
    pub fn is_plain_shift(&self) -> bool {
        let scheduler = &self.scheduler;
        let keeps_its_end = self.grid == Grid::Euler && scheduler.use_dynamic_shifting;
        scheduler.terminal().is_none() && !scheduler.is_respaced() && !keeps_its_end
    }

    /// The checkpoint's shift for a latent of this many tokens.
    pub fn shift(&self, tokens: usize, steps: usize) -> f64 {
        let scheduler = &self.scheduler;
        let tokens = tokens as f64;
        if !scheduler.use_dynamic_shifting {
            return scheduler.shift;
        }
        let mu = if self.kind == ScheduleKind::Flux2 {
            // diffusers' `compute_empirical_mu`, which was fitted at 200 steps and at 10.
            let mu_200 = 1.6927e-4 * tokens + 0.456_666_66;
            let mu_10 = 8.738_095_24e-5 * tokens + 1.898_333_33;
            let by_steps = mu_200 + (steps as f64 - 200.0) * (mu_200 - mu_10) / 190.0;
            if tokens > 4300.0 { mu_200 } else { by_steps }
        } else {
            let base = scheduler.base_shift.unwrap_or(0.5);
            let max = scheduler.max_shift.unwrap_or(if self.kind == ScheduleKind::Sd3 {
                1.16
            } else {
                1.15
            });
            let span = scheduler.max_image_seq_len - scheduler.base_image_seq_len;
            base + (max - base) * (tokens - scheduler.base_image_seq_len) / span
        };
        match scheduler.time_shift_type {
            TimeShift::Exponential => libm::exp(mu),
            TimeShift::Linear => mu,
        }
    }

    /// The `steps + 1` sigmas of a request's shift, to which the checkpoint adds nothing.
    pub fn given_sigmas(&self, steps: usize, shift: f64) -> Vec<f64> {
        // The two forms of a shift round differently, and an echoed default must keep its bits.
        let is_dynamic = self.scheduler.use_dynamic_shifting && self.is_plain_shift();
        let mut sigmas = self.shifted(steps, shift, is_dynamic);
        sigmas.push(0.0);
        sigmas
    }

    /// The `steps + 1` sigmas that the checkpoint's scheduler makes with this shift.
    pub fn checkpoint_sigmas(&self, steps: usize, shift: f64) -> Vec<f64> {
        let mut sigmas = self.shifted(steps, shift, self.scheduler.use_dynamic_shifting);
        if let Some(terminal) = self.scheduler.terminal().filter(|_| steps > 1) {
            self.stretch(&mut sigmas, terminal);
        }
        if self.scheduler.is_respaced() {
            self.respace(&mut sigmas);
        }
        sigmas.push(0.0);
        sigmas
    }

    /// Euler's scheduler rounds a grid that it is given to f32.
    fn is_single_precision(&self) -> bool {
        self.grid == Grid::Even && !self.scheduler.is_unipc()
    }

    /// Each sigma is computed in the precision that diffusers computes it in.
    fn shifted(&self, steps: usize, shift: f64, is_dynamic: bool) -> Vec<f64> {
        let shift_f32 = |t: f32| match is_dynamic {
            true => shift as f32 / (shift as f32 + (t.recip() - 1.0)),
            false => shift as f32 * t / (1.0 + (shift - 1.0) as f32 * t),
        };
        let last_t = match self.grid {
            Grid::Even => (steps as f64).recip(),
            Grid::Euler if is_dynamic => TIMESTEP_SCALE.recip().into(),
            Grid::Euler => shift_f32(TIMESTEP_SCALE.recip()).into(),
            Grid::Unipc => 1e-3,
        };
        let gaps = if self.grid == Grid::Unipc { steps } else { steps - 1 };
        let shift_one = |t: f64| match self.is_single_precision() {
            true => shift_f32(t as f32).into(),
            false => shift * t / (1.0 + (shift - 1.0) * t),
        };
        if steps == self.sample_sigmas.len() {
            return self.sample_sigmas.iter().map(|&t| shift_one(t).min(1.0)).collect();
        }
        let sigma = |step: usize| {
            // As NumPy's linspace rounds it, which shows where UniPC truncates a timestep.
            let spacing = (last_t - 1.0) / gaps as f64;
            shift_one(if step == gaps { last_t } else { step as f64 * spacing + 1.0 })
        };
        std::iter::once(1.0).chain((1..steps).map(sigma)).collect()
    }

    fn stretch(&self, sigmas: &mut [f64], terminal: f64) {
        let last = sigmas[sigmas.len() - 1];
        for sigma in sigmas {
            *sigma = if self.is_single_precision() {
                let stretch = (1.0 - last as f32) / (1.0 - terminal as f32);
                (1.0 - (1.0 - *sigma as f32) / stretch).into()
            } else {
                1.0 - (1.0 - *sigma) / ((1.0 - last) / (1.0 - terminal))
            };
        }
    }

    /// Between the same ends, spaces them evenly in their seventh roots (Karras et al., 2022) or in
    /// their logarithms.
    fn respace(&self, sigmas: &mut [f64]) {
        const RHO: f64 = 7.0;
        let sigma_max = self.scheduler.sigma_max.unwrap_or(sigmas[0]);
        let sigma_min = self.scheduler.sigma_min.unwrap_or(sigmas[sigmas.len() - 1]);
        let ends = [sigma_max, sigma_min];
        let gaps = (sigmas.len() - 1).max(1) as f64;
        for (step, sigma) in sigmas.iter_mut().enumerate() {
            let between = |[first, last]: [f64; 2]| first + (last - first) * step as f64 / gaps;
            *sigma = if self.scheduler.use_karras_sigmas {
                libm::pow(between(ends.map(|end| libm::pow(end, RHO.recip()))), RHO)
            } else {
                libm::exp(between(ends.map(libm::log)))
            };
        }
    }
}

pub fn check(sigmas: &[f32]) -> Result<()> {
    require!(sigmas.len() >= 2, "sigmas needs at least two values: one for each step, then 0");
    require!(sigmas[0] <= 1.0, "sigmas must start at 1 or below, not at {}", sigmas[0]);
    for (index, &[before, sigma]) in (1..).zip(sigmas.array_windows()) {
        let falls = sigma < before;
        require!(falls, "sigmas must fall, but sigmas[{index}] = {sigma} follows {before}");
    }
    let last = sigmas[sigmas.len() - 1];
    require!(last == 0.0, "sigmas must end in 0, not in {last}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::from_json;
    use crate::samplers::scheduler::EULER;
    use crate::testing;

    #[test]
    fn sigmas_are_those_of_diffusers() {
        let records: Vec<(usize, f64, Vec<f32>)> = testing::json("schedules.json");
        assert!(!records.is_empty());
        for (steps, shift, sigmas) in records {
            let keys = EULER.resolve(Default::default()).unwrap();
            let schedule =
                Schedule::new(ScheduleKind::Sd3, from_json(keys.into()).unwrap()).unwrap();
            let ours = schedule.given_sigmas(steps, shift);
            let ours: Vec<f32> = ours.into_iter().map(|sigma| sigma as f32).collect();
            assert_eq!(ours, sigmas, "{steps} steps at shift {shift}");
        }
    }
}
