//! Putting a checkpoint's weights where the kernels want them.

use rollflow_kernels::Kernels;
use sha2::{Digest, Sha256};

use super::sources::Matched;
use super::{
    Catalog, Location, ParamInfo, ParamSpec, Parameter, Precision, Slot, WeightLoader, Weights,
};
use crate::error::Result;
use crate::memory;
use crate::progress::{Progress, Report, Unit};

#[derive(Clone, Copy)]
pub struct LoadOptions<'a> {
    pub kernels: &'a Kernels,
    /// The type that a CPU keeps weights in, if not the stored one.
    pub dtype: Option<Precision>,
    /// The components that a GPU leaves on the host.
    pub is_offloaded: &'a (dyn Fn(&str) -> bool + Sync),
}

impl LoadOptions<'_> {
    fn entry(&self, Matched { component, parameter, source }: &Matched) -> ParamInfo {
        let on_gpu = if parameter.keeps_f32 { Precision::F32 } else { Precision::Bf16 };
        let (place, precision) = match self.kernels.is_gpu() {
            true if (self.is_offloaded)(component.name) => (Location::Offloaded, on_gpu),
            true => (Location::Gpu, on_gpu),
            false => (Location::Cpu, self.dtype.unwrap_or(source.precision)),
        };
        let Parameter { name, shape, layout, partition, .. } = (*parameter).clone();
        ParamInfo {
            component: *component,
            name,
            spec: ParamSpec { shape, layout, precision, place, partition },
        }
    }
}

impl WeightLoader<'_> {
    fn all(&self) -> Result<Vec<Matched<'_>>> {
        Ok(self.matched()?.into_iter().flat_map(|(_, matched)| matched).collect())
    }

    /// Only headers are read.
    pub fn catalog(&self, placement: LoadOptions) -> Result<Catalog> {
        let entries = self.all()?.iter().map(|own| placement.entry(own)).collect();
        Ok(Catalog::new(entries, self.configs.clone()))
    }

    /// Stands for the `chosen` components' values, of which it reads a few from each tensor.
    pub fn sample_hash(&self, chosen: impl Fn(&str) -> bool) -> Result<String> {
        let mut hasher = Sha256::new();
        for Matched { parameter, source, .. } in
            self.all()?.iter().filter(|own| chosen(own.component.name))
        {
            hasher.update(source.bytes(parameter.shape.iter().product::<usize>().min(256))?);
        }
        Ok(format!("{:x}", hasher.finalize()))
    }

    pub fn load(&self, kernels: &Kernels, catalog: &Catalog, report: Report) -> Result<Weights> {
        let specs = || catalog.entries.iter().map(|entry| &entry.spec);
        let host_bytes: usize =
            specs().filter(|spec| spec.place != Location::Gpu).map(ParamSpec::bytes).sum();
        let advice = "load fewer components, or use a 16-bit dtype";
        memory::require(host_bytes as f64, "the model", advice)?;

        let mut slots = Vec::new();
        let (mut done, total) = (0, specs().map(|spec| spec.bytes() as u64).sum());
        for (spec, tensor) in specs().zip(&self.all()?) {
            slots.push(Slot::new(spec.clone(), Some(spec.load(kernels, &tensor.source)?)));
            done += spec.bytes() as u64;
            report(Progress { task: "loading", done, total, unit: Unit::Bytes });
        }
        self.check_unchanged()?;
        Ok(Weights { slots })
    }
}
