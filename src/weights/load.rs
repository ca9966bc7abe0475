//! Loading a checkpoint's weights onto their device.

use rollflow_kernels::Kernels;
use sha2::{Digest, Sha256};

use super::matching::Matched;
use super::{
    Catalog, Component, Location, ParamInfo, ParamSpec, Parameter, Precision, Quantization, Slot,
    WeightLoader, Weights,
};
use crate::error::Result;
use crate::memory;
use crate::progress::{Progress, Report, Unit};

#[derive(Clone, Copy)]
pub struct LoadOptions<'a> {
    pub kernels: &'a Kernels,
    /// The dtype that a CPU keeps weights in, if not the stored one.
    pub dtype: Option<Precision>,
    /// For the layers that are not stored quantized.
    pub quantization: Option<Quantization>,
    /// Where a parameter is kept, if there is a GPU.
    pub location: &'a (dyn Fn(&Component, &Parameter) -> Location + Sync),
}

impl LoadOptions<'_> {
    fn param_info(&self, Matched { component, parameter, source }: &Matched) -> ParamInfo {
        let asked = self.quantization.and_then(|asked| asked.type_for(parameter));
        let quantization = parameter.stored_quantization(source).or(asked);
        let on_gpu = if parameter.keeps_f32 { Precision::F32 } else { Precision::Bf16 };
        let (location, precision) = match self.kernels.is_gpu() {
            true => ((self.location)(component, parameter), on_gpu),
            false if quantization.is_some() => (Location::Cpu, Precision::F32),
            false => (Location::Cpu, self.dtype.unwrap_or(source.precision)),
        };
        let Parameter { name, shape, layout, partition, .. } = (*parameter).clone();
        let spec = ParamSpec { shape, layout, precision, quantization, location, partition };
        ParamInfo { component: *component, name, spec }
    }
}

impl WeightLoader<'_> {
    fn all_matched(&self) -> Result<Vec<Matched<'_>>> {
        Ok(self.matched()?.into_iter().flat_map(|(_, matched)| matched).collect())
    }

    /// Only headers are read.
    pub fn catalog(&self, options: LoadOptions) -> Result<Catalog> {
        let entries =
            self.all_matched()?.iter().map(|matched| options.param_info(matched)).collect();
        Ok(Catalog::new(entries, self.configs.clone()))
    }

    /// Hashes the first few values of each selected tensor, so that ranks can compare checkpoints.
    pub fn sample_hash(&self, is_selected: impl Fn(&str) -> bool) -> Result<String> {
        let mut hasher = Sha256::new();
        for Matched { component, parameter, source } in self.all_matched()? {
            if is_selected(component.name) {
                source.hash_sample(&parameter.shape, &mut hasher)?;
            }
        }
        Ok(format!("{:x}", hasher.finalize()))
    }

    pub fn load(&self, kernels: &Kernels, catalog: &Catalog, report: Report) -> Result<Weights> {
        let specs = || catalog.entries.iter().map(|entry| &entry.spec);
        let host_bytes: usize =
            specs().filter(|spec| spec.location != Location::Gpu).map(ParamSpec::bytes).sum();
        let advice = "load fewer components, or use a 16-bit dtype or --quantization";
        memory::require(host_bytes as f64, "the model", advice)?;

        let mut slots = Vec::new();
        let mut done = 0;
        let total = specs().map(|spec| spec.bytes() as u64).sum();
        for (spec, tensor) in specs().zip(&self.all_matched()?) {
            slots.push(Slot::new(spec.clone(), Some(spec.load(kernels, &tensor.source)?)));
            done += spec.bytes() as u64;
            report(Progress { task: "loading", done, total, unit: Unit::Bytes });
        }
        self.check_unchanged()?;
        Ok(Weights { slots })
    }
}
