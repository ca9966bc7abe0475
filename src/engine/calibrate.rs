//! Fitting TeaCache's curves for a loaded model, and measuring what each threshold then costs.

use serde::Serialize;

use super::offline::Engine;
use crate::cache::{Calibration, Curve};
use crate::error::{Result, require};
use crate::memory::Limits;
use crate::progress::Report;
use crate::request::{DiffusionParams, Keep, Output, Params, PixelType, RawRequest};
use crate::request::{RequestOutput, TeaCacheParams};

/// The recommended threshold is the quickest whose worst sample keeps this many decibels.
pub const GOOD_PSNR: f64 = 30.0;

#[derive(Serialize)]
pub struct Trial {
    pub threshold: f64,
    /// In denoiser evaluations.
    pub speed_up: f64,
    /// In decibels, against the pixels without TeaCache, and at most 100.
    pub mean_psnr: f64,
    pub worst_psnr: f64,
}

/// `request` must have a seed, since every threshold runs it again.
pub fn calibrate(
    engine: &Engine,
    mut request: RawRequest,
    fingerprint: &str,
    thresholds: &[f64],
    report: Report,
) -> Result<(Calibration, Vec<Trial>)> {
    let pipeline = engine.model().pipeline()?;
    request.fields.keep = Some(Keep::Positions(Vec::new()));
    request.fields.outputs = Some(vec![Output::Pixels]);
    request.fields.pixel_dtype = Some(PixelType::F32);
    let run = |threshold: f64, calibration: Calibration| {
        let mut params = DiffusionParams::check(pipeline, Limits::NONE, request.clone())?;
        let observes = threshold == 0.0;
        params.teacache = Some(TeaCacheParams { threshold, calibration, observes });
        engine.run(&Params::Diffusion(params.into()), report)
    };

    let curves = vec![Curve::fit(&[]); pipeline.experts.len()];
    let model = &engine.state.policies.provenance.model;
    let mut calibration = Calibration::new(model, fingerprint, 0.0, curves);
    let exact = run(0.0, calibration.clone())?;
    let observations = &exact.teacache_observations;
    require!(observations.len() >= 5, "a calibration needs more steps or more prompts");
    for (expert, curve) in calibration.curves.iter_mut().enumerate() {
        let observed = observations.iter().filter(|observation| observation.expert == expert);
        let pairs = observed.map(|observed| [observed.input_change, observed.residual_change]);
        *curve = Curve::fit(&pairs.collect::<Vec<_>>());
    }

    let mut trials = Vec::new();
    for &threshold in thresholds {
        trials.push(Trial::new(threshold, &run(threshold, calibration.clone())?, &exact));
    }
    calibration.threshold = trials
        .iter()
        .filter(|trial| trial.speed_up > 1.0 && trial.worst_psnr >= GOOD_PSNR)
        .max_by(|a, b| a.speed_up.total_cmp(&b.speed_up).then(b.threshold.total_cmp(&a.threshold)))
        .map_or(0.0, |trial| trial.threshold);
    Ok((calibration, trials))
}

impl Trial {
    fn new(threshold: f64, cached: &RequestOutput, exact: &RequestOutput) -> Self {
        let psnr = |row: usize| {
            let got = cached.tensors["pixels"].at(&[row]).values();
            let want = exact.tensors["pixels"].at(&[row]).values();
            let error: f64 = got.iter().zip(&want).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            (-10.0 * (error / want.len() as f64).log10()).min(100.0)
        };
        let psnrs: Vec<f64> = (0..exact.tensors["pixels"].shape()[0]).map(psnr).collect();
        Self {
            threshold,
            speed_up: exact.denoiser_evaluations as f64 / cached.denoiser_evaluations as f64,
            mean_psnr: psnrs.iter().sum::<f64>() / psnrs.len() as f64,
            worst_psnr: psnrs.into_iter().fold(f64::INFINITY, f64::min),
        }
    }
}
