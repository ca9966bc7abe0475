//! Matching a TeaCache calibration to the model that it was fitted on.

use sha2::{Digest, Sha256};

use super::{EXPERTS, Pipeline};
use crate::cache::Calibration;
use crate::error::{Result, invalid, require};
use crate::weights::Plan;

/// Where a checkpoint may keep a calibration.
pub const CALIBRATION_FILE: &str = "teacache.json";

/// A hash of the names and shapes of the denoisers' tensors.
pub fn fingerprint(plan: &Plan) -> String {
    let mut lines = Vec::new();
    for (component, parameters) in &plan.components {
        for parameter in parameters.iter().filter(|_| EXPERTS.contains(&component.name)) {
            lines.push(format!("{}.{} {:?}\n", component.name, parameter.name, parameter.shape));
        }
    }
    lines.sort_unstable();
    format!("{:.16x}", Sha256::digest(lines.concat()))
}

impl Pipeline {
    pub fn set_calibration(&mut self, calibration: Calibration, plan: &Plan) -> Result<()> {
        require!(
            calibration.fingerprint == fingerprint(plan)
                && calibration.curves.len() == self.experts.len(),
            "it was fitted on {}, whose denoiser differs from this model's; remove it, or make another with `rollflow calibrate`",
            calibration.model.escape_debug()
        );
        self.calibration = Some(calibration);
        Ok(())
    }

    pub fn calibration(&self) -> Result<&Calibration> {
        self.calibration.as_ref().ok_or_else(|| {
            invalid!("teacache has no coefficients for this model; fit them with `rollflow calibrate`, and load them with --teacache-calibration")
        })
    }
}
