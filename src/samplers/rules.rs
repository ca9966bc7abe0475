//! Step rules. Each gives the next latent's mean as a weighted sum of the latent `x`, the
//! velocity `v` and, for DPM2, the previous step's denoised latent.

use std::f64::consts::{FRAC_PI_2, TAU};

use crate::rollout::request::Rule;

#[derive(Clone, Copy, Debug, Default)]
pub struct Transition {
    pub latent_weight: f32,
    pub velocity_weight: f32,
    pub history_weight: Option<f32>,
    pub noise: Option<Noise>,
}

/// The Gaussian that a stochastic step adds to its mean.
#[derive(Clone, Copy, Debug)]
pub struct Noise {
    pub std: f32,
    /// Score with the Gaussian's density; otherwise with minus the squared error alone.
    pub constants: bool,
}

impl Noise {
    /// The mean log-probability of a sample's elements.
    pub fn log_prob(self, squared_error: f64) -> f32 {
        let std = f64::from(self.std);
        let density = -squared_error / (2.0 * std * std) - libm::log(std) - 0.5 * libm::log(TAU);
        (if self.constants { density } else { -squared_error }) as f32
    }
}

pub fn euler(sigmas: &[f32], step: usize) -> Transition {
    Transition {
        latent_weight: 1.0,
        velocity_weight: sigmas[step + 1] - sigmas[step],
        ..Default::default()
    }
}

/// DPM-Solver++(2M) (Lu et al., 2022) on a flow. Its first and last steps are Euler's.
pub fn dpm2(sigmas: &[f32], step: usize) -> Transition {
    if step == 0 || step + 2 == sigmas.len() {
        return euler(sigmas, step);
    }
    let [before, sigma, next] = [step - 1, step, step + 1].map(|at| f64::from(sigmas[at]));
    let lambda = |sigma: f64| libm::log((1.0 - sigma) / sigma);
    let h = lambda(next) - lambda(sigma);
    // After a sigma of 1 the previous step was infinitely long, and this is zero.
    let slope = h / (2.0 * (lambda(sigma) - lambda(before)));
    let denoised_weight = -(1.0 - next) * libm::expm1(-h);
    Transition {
        latent_weight: (next / sigma + denoised_weight * (1.0 + slope)) as f32,
        velocity_weight: (-sigma * denoised_weight * (1.0 + slope)) as f32,
        history_weight: Some((-denoised_weight * slope) as f32),
        noise: None,
    }
}

/// The arithmetic is f32, as the trainers' is, so that their replay rounds as we do.
pub fn stochastic(
    sigmas: &[f32],
    step: usize,
    rule: Rule,
    noise_level: f64,
    constants: bool,
) -> Transition {
    let (sigma, next, eta) = (sigmas[step], sigmas[step + 1], noise_level as f32);
    let diffusing = |g: f32| {
        let d = next - sigma;
        let latent_weight = 1.0 + g * g / (2.0 * sigma) * d;
        let velocity_weight = (1.0 + g * g * (1.0 - sigma) / (2.0 * sigma)) * d;
        (latent_weight, velocity_weight, g * (-d).sqrt())
    };
    let (latent_weight, velocity_weight, std) = match rule {
        // Flow-GRPO (Liu et al., 2025). Its diffusion is infinite at 1, so the next sigma stands in.
        Rule::Flow => {
            let below_one =
                sigmas[step..].iter().find(|&&sigma| sigma <= 1.0 - 1e-5).unwrap_or(&0.0);
            diffusing((sigma / (1.0 - below_one)).sqrt() * eta)
        }
        // DanceGRPO (Xue et al., 2025).
        Rule::Dance => diffusing(eta),
        // Coefficients-preserving sampling (Wang and Yu, 2025).
        Rule::Cps => {
            let std = next * libm::sin(noise_level * FRAC_PI_2) as f32;
            let kept = (next * next - std * std).sqrt();
            (1.0 - next + kept, kept * (1.0 - sigma) - (1.0 - next) * sigma, std)
        }
    };
    Transition {
        latent_weight,
        velocity_weight,
        history_weight: None,
        noise: Some(Noise { std, constants }),
    }
}
