//! Step rules. Each gives the next latent's mean as a weighted sum of the latent `x`, the
//! velocity `v` and, for a second-order solver, what the previous step left behind.

use std::f64::consts::{FRAC_PI_2, TAU};

use serde::{Deserialize, Serialize};

/// The stochastic step of Flow-GRPO, DanceGRPO or coefficients-preserving sampling.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Rule {
    Flow,
    Dance,
    Cps,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Transition {
    pub latent_weight: f32,
    pub velocity_weight: f32,
    /// The weight of the previous step's denoised latent (its x0 prediction).
    pub history_weight: Option<f32>,
    /// The weight of the tensor that the previous step carried over.
    pub carried_weight: Option<f32>,
    /// What to carry to the next step: the weights of this step's latent and denoised latent, and
    /// of the two that the previous step left.
    pub carry: Option<[f32; 4]>,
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
    let velocity_weight = sigmas[step + 1] - sigmas[step];
    Transition { latent_weight: 1.0, velocity_weight, ..Default::default() }
}

/// Half the log-SNR, λ in the DPM-Solver and UniPC papers.
fn lambda(sigma: f64) -> f64 {
    libm::log((1.0 - sigma) / sigma)
}

/// DPM-Solver++(2M) (Lu et al., 2022) on a flow. Its first and last steps are Euler's.
pub fn dpm2(sigmas: &[f32], step: usize) -> Transition {
    if step == 0 || step + 2 == sigmas.len() {
        return euler(sigmas, step);
    }
    let [before, sigma, next] = [step - 1, step, step + 1].map(|index| f64::from(sigmas[index]));

    let h = lambda(next) - lambda(sigma);
    // After a sigma of 1 the previous step was infinitely long, and this is zero.
    let slope = h / (2.0 * (lambda(sigma) - lambda(before)));
    let denoised_weight = -(1.0 - next) * libm::expm1(-h);
    Transition {
        latent_weight: (next / sigma + denoised_weight * (1.0 + slope)) as f32,
        velocity_weight: (-sigma * denoised_weight * (1.0 + slope)) as f32,
        history_weight: Some((-denoised_weight * slope) as f32),
        ..Default::default()
    }
}

/// UniPC (Zhao et al., 2023) of order 2, with B(h) = eʰ − 1. Each step first corrects its latent with
/// the prediction that has just been made from it. All that the correction needs of earlier steps is
/// summed into the one tensor that is carried.
pub fn unipc(sigmas: &[f32], step: usize) -> Transition {
    let [sigma, next] = [step, step + 1].map(|index| f64::from(sigmas[index]));
    let is_last = step + 2 == sigmas.len();
    // The corrected latent is `direct` times the latent, plus what was carried, plus `fresh` times
    // the denoised latent.
    let (direct, fresh) =
        if step == 0 { (1.0, 0.0) } else { (0.0, corrector(sigmas, step - 1)[1]) };
    let kept = next / sigma;
    let gained = 1.0 - kept;
    let slope = match step == 0 || is_last {
        true => 0.0,
        false => {
            0.5 * (lambda(next) - lambda(sigma)) / (lambda(sigma) - lambda(sigmas[step - 1].into()))
        }
    };
    let denoised_weight = kept * fresh + gained * (1.0 + slope);
    let carry = || {
        let [older, newer] = corrector(sigmas, step);
        [kept * direct, kept * fresh + gained - older - newer, older, kept]
            .map(|weight| weight as f32)
    };
    Transition {
        latent_weight: (kept * direct + denoised_weight) as f32,
        velocity_weight: (-sigma * denoised_weight) as f32,
        history_weight: (step > 0).then_some((-gained * slope) as f32),
        carried_weight: (step > 0).then_some(kept as f32),
        carry: (!is_last).then(carry),
        noise: None,
    }
}

/// In the correction of `step`'s result, the weights of the denoised latents of the step before it
/// and of the step after it.
fn corrector(sigmas: &[f32], step: usize) -> [f64; 2] {
    let [sigma, next] = [step, step + 1].map(|index| f64::from(sigmas[index]));
    let gained = 1.0 - next / sigma;
    if step == 0 {
        return [0.0, 0.5 * gained];
    }
    let h = lambda(next) - lambda(sigma);
    let ratio = (lambda(sigmas[step - 1].into()) - lambda(sigma)) / h;
    let b = libm::expm1(-h);
    let first = -b / h - 1.0;
    let sum = first / b;
    let moment = 2.0 * (-first / h - 0.5) / b;
    let older = (sum - moment) / (1.0 - ratio);
    [gained * older / ratio, gained * (sum - older)]
}

/// The arithmetic is f32, as the trainers' is, so that their replay rounds as we do.
pub fn stochastic(
    sigmas: &[f32],
    step: usize,
    rule: Rule,
    noise_level: f64,
    constants: bool,
) -> Transition {
    let [sigma, next] = [sigmas[step], sigmas[step + 1]];
    let eta = noise_level as f32;
    let euler_maruyama = |g: f32| {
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
            euler_maruyama((sigma / (1.0 - below_one)).sqrt() * eta)
        }
        // DanceGRPO (Xue et al., 2025).
        Rule::Dance => euler_maruyama(eta),
        // Coefficients-preserving sampling (Wang and Yu, 2025).
        Rule::Cps => {
            let std = next * libm::sin(noise_level * FRAC_PI_2) as f32;
            let kept = (next * next - std * std).sqrt();
            (1.0 - next + kept, kept * (1.0 - sigma) - (1.0 - next) * sigma, std)
        }
    };
    let noise = Some(Noise { std, constants });
    Transition { latent_weight, velocity_weight, noise, ..Default::default() }
}
