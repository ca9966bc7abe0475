//! Which steps of its schedule a request runs, which of those are stochastic, and what it keeps of them.
//!
//! A request always describes the whole schedule. `start_step` and `stop_step` only choose the part
//! that runs, so the same request serves for each part of a rollout.

use std::ops::Range;

use super::fields::{Keep, Output, RequestFields, SdeSteps};

impl RequestFields {
    /// As in diffusers, a strength below 1 leaves out the earliest steps.
    pub fn first_step(&self) -> usize {
        let steps = self.steps.unwrap_or(0);
        let left_out = steps as f64 - steps as f64 * self.strength.unwrap_or(1.0);
        (left_out as usize).min(steps.saturating_sub(1))
    }

    /// The steps that run.
    pub fn step_range(&self) -> Range<usize> {
        self.start_step.unwrap_or(self.first_step())..self.stop_step.or(self.steps).unwrap_or(0)
    }

    /// Whether it goes on from a latent that earlier steps made.
    pub fn resumes(&self) -> bool {
        self.step_range().start > self.first_step()
    }

    /// As they were given: none, one for all prompts, or one for each.
    pub fn sde_windows(&self) -> &[Vec<usize>] {
        self.sde.as_ref().and_then(|sde| sde.steps.as_ref()).map_or(&[], SdeSteps::windows)
    }

    pub fn per_prompt_windows(&self) -> Option<&Vec<Vec<usize>>> {
        match self.sde.as_ref()?.steps.as_ref()? {
            SdeSteps::Shared(_) => None,
            SdeSteps::PerPrompt(windows) => Some(windows),
        }
    }

    pub fn set_per_prompt_windows(&mut self, windows: Option<Vec<Vec<usize>>>) {
        if let Some((sde, windows)) = self.sde.as_mut().zip(windows) {
            sde.steps = Some(SdeSteps::PerPrompt(windows));
        }
    }

    /// A prompt's stochastic steps in the whole schedule.
    pub fn sde_window(&self, prompt: usize) -> &[usize] {
        let windows = self.sde_windows();
        windows.get(prompt).or(windows.first()).map_or(&[], Vec::as_slice)
    }

    /// A prompt's stochastic steps that run. They are the columns of `log_probs` and `means`.
    pub fn sde_steps(&self, prompt: usize) -> &[usize] {
        let window = self.sde_window(prompt);
        let Range { start, end } = self.step_range();
        let [from, to] = [start, end].map(|bound| window.partition_point(|&step| step < bound));
        window.get(from..to).unwrap_or_default()
    }

    /// [`sde_steps`](Self::sde_steps) for each window.
    pub fn all_sde_steps(&self) -> impl Iterator<Item = &[usize]> {
        (0..self.sde_windows().len()).map(|prompt| self.sde_steps(prompt))
    }

    /// Every prompt has as many.
    pub fn num_sde_steps(&self) -> usize {
        self.sde_steps(0).len()
    }

    /// The shape of `sde_steps` and `step_std`.
    pub fn sde_shape(&self) -> Vec<usize> {
        self.per_prompt_windows().map(Vec::len).into_iter().chain([self.num_sde_steps()]).collect()
    }

    /// A step's column in `log_probs`, if the step is stochastic for that sample.
    pub fn sde_column(&self, row: usize, step: usize) -> Option<usize> {
        self.sde_steps(row / self.group_size()).binary_search(&step).ok()
    }

    /// The positions of the latents that are kept, in order.
    pub fn positions(&self) -> Vec<usize> {
        let Range { start, end } = self.step_range();
        let Some(Keep::Positions(asked)) = &self.keep else { return (start..=end).collect() };
        let asked = asked.iter().copied().filter(|position| (start..=end).contains(position));
        let scored = self.all_sde_steps().flatten().flat_map(|&step| [step, step + 1]);
        sorted_set(asked.chain(scored).chain([end]))
    }

    /// The columns of `velocities`, if it is asked for: the steps that have both ends kept.
    pub fn velocity_steps(&self) -> Vec<usize> {
        let positions = if self.wants(Output::Velocities) { self.positions() } else { Vec::new() };
        positions.windows(2).filter(|ends| ends[0] + 1 == ends[1]).map(|ends| ends[0]).collect()
    }
}

pub fn sorted_set(indices: impl IntoIterator<Item = usize>) -> Vec<usize> {
    indices.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}
