//! Fitting TeaCache's curves for a loaded model, and measuring what each threshold then costs.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;

use super::{Engine, Extras, Order};
use crate::cache::{Calibration, Curve};
use crate::error::{Result, failed, require};
use crate::pipelines::Model;
use crate::progress::Report;
use crate::rollout::request::{Fields, Keep, Output, PixelType};
use crate::rollout::{Request, Trajectory};

/// The recommended threshold is the quickest whose worst sample keeps this.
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

impl Engine {
    /// Leaves the engine with the calibration that it returns.
    pub(crate) fn calibrate(
        &mut self,
        request: &Request,
        fingerprint: &str,
        thresholds: &[f64],
        report: Report,
    ) -> Result<(Calibration, Vec<Trial>)> {
        let experts = self.model.pipeline()?.experts.len();
        let mut calibration = Calibration::new(
            &self.provenance.model,
            fingerprint,
            0.0,
            vec![Curve::fit(&[]); experts],
        );
        self.recalibrate(&calibration)?;
        let roll_out = |engine: &Self, fields: &Fields, threshold: f64| {
            let fields = Fields {
                teacache: Some(threshold),
                keep: Some(Keep::Positions(Vec::new())),
                outputs: Some(vec![Output::Pixels]),
                pixel_dtype: Some(PixelType::F32),
                ..fields.clone()
            };
            let request = Request { fields, tensors: request.tensors.clone() };
            let extras = Extras { observes: threshold == 0.0, ..Extras::default() };
            engine.run_alone(Order::Rollout(Cow::Owned(request), extras), report)?.rolled()
        };
        let (whole, asides) = roll_out(self, &request.fields, 0.0)?;
        require!(asides.observations.len() >= 5, "a calibration needs more steps or more prompts");
        for (expert, curve) in calibration.curves.iter_mut().enumerate() {
            let own = asides.observations.iter().filter(|own| own.expert == expert);
            *curve = Curve::fit(&own.map(|own| own.changes).collect::<Vec<_>>());
        }
        self.recalibrate(&calibration)?;

        let trial = |&threshold: &f64| {
            Ok(Trial::of(threshold, &roll_out(self, &whole.header.request, threshold)?.0, &whole))
        };
        let trials = thresholds.iter().map(trial).collect::<Result<Vec<_>>>()?;
        let good = trials.iter().filter(|own| own.speed_up > 1.0 && own.worst_psnr >= GOOD_PSNR);
        calibration.threshold = good
            .max_by(|a, b| {
                a.speed_up.total_cmp(&b.speed_up).then(b.threshold.total_cmp(&a.threshold))
            })
            .map_or(0.0, |own| own.threshold);
        self.recalibrate(&calibration)?;
        Ok((calibration, trials))
    }

    fn recalibrate(&mut self, calibration: &Calibration) -> Result<()> {
        let pipeline = match &mut self.model {
            Model::Diffusion(pipeline) => Arc::get_mut(pipeline),
            Model::Language(_) => None,
        };
        let pipeline =
            pipeline.ok_or_else(|| failed!("a model that is being served cannot be calibrated"))?;
        pipeline.calibration = Some(calibration.clone());
        Ok(())
    }
}

impl Trial {
    fn of(threshold: f64, cached: &Trajectory, whole: &Trajectory) -> Self {
        let psnr = |row: usize| {
            let [got, want] = [cached, whole].map(|own| own.tensors["pixels"].at(&[row]).values());
            let error: f64 =
                got.iter().zip(&want).map(|(got, want)| f64::from(got - want).powi(2)).sum();
            (-10.0 * (error / want.len() as f64).log10()).min(100.0)
        };
        let all: Vec<f64> = (0..whole.rows()).map(psnr).collect();
        Self {
            threshold,
            speed_up: whole.header.denoiser_evaluations as f64
                / cached.header.denoiser_evaluations as f64,
            mean_psnr: all.iter().sum::<f64>() / all.len() as f64,
            worst_psnr: all.into_iter().fold(f64::INFINITY, f64::min),
        }
    }
}
