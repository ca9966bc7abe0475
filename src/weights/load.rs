//! Putting a checkpoint's weights where the kernels want them.

use rollflow_kernels::Kernels;
use sha2::{Digest, Sha256};

use super::sources::Matched;
use super::{Catalog, Entry, Form, Parameter, Place, Precision, Slot, Sources, Weights};
use crate::error::Result;
use crate::memory;
use crate::progress::{Progress, Report, Unit};

#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub kernels: &'a Kernels,
    /// The type that a CPU keeps weights in, if not the stored one.
    pub dtype: Option<Precision>,
    /// The components that a GPU leaves on the host.
    pub is_offloaded: &'a (dyn Fn(&str) -> bool + Sync),
}

impl Placement<'_> {
    fn entry(&self, Matched { component, parameter, source }: &Matched) -> Entry {
        let on_gpu = if parameter.keeps_f32 { Precision::F32 } else { Precision::Bf16 };
        let (place, precision) = match self.kernels.is_gpu() {
            true if (self.is_offloaded)(component.name) => (Place::Offloaded, on_gpu),
            true => (Place::Gpu, on_gpu),
            false => (Place::Cpu, self.dtype.unwrap_or(source.precision)),
        };
        let Parameter { name, shape, layout, shares, .. } = (*parameter).clone();
        Entry {
            component: *component,
            name,
            form: Form { shape, layout, precision, place, shares },
        }
    }
}

impl Sources<'_> {
    fn all(&self) -> Result<Vec<Matched<'_>>> {
        Ok(self.matched()?.into_iter().flat_map(|(_, matched)| matched).collect())
    }

    /// Only headers are read.
    pub fn catalog(&self, placement: Placement) -> Result<Catalog> {
        let entries = self.all()?.iter().map(|own| placement.entry(own)).collect();
        Ok(Catalog::new(entries, self.configs.clone()))
    }

    /// Stands for the `chosen` components' values, of which it reads a few from each tensor.
    pub fn sample(&self, chosen: impl Fn(&str) -> bool) -> Result<String> {
        let mut hasher = Sha256::new();
        for Matched { parameter, source, .. } in
            self.all()?.iter().filter(|own| chosen(own.component.name))
        {
            hasher.update(source.bytes(parameter.shape.iter().product::<usize>().min(256))?);
        }
        Ok(format!("{:x}", hasher.finalize()))
    }

    pub fn load(&self, kernels: &Kernels, catalog: &Catalog, report: Report) -> Result<Weights> {
        let forms = || catalog.entries.iter().map(|entry| &entry.form);
        let host_bytes: usize =
            forms().filter(|form| form.place != Place::Gpu).map(Form::bytes).sum();
        let advice = "load fewer components, or use a 16-bit dtype";
        memory::require(host_bytes as f64, "the model", advice)?;

        let mut slots = Vec::new();
        let (mut done, total) = (0, forms().map(|form| form.bytes() as u64).sum());
        for (form, tensor) in forms().zip(&self.all()?) {
            slots.push(Slot::new(form.clone(), Some(form.load(kernels, &tensor.source)?)));
            done += form.bytes() as u64;
            report(Progress { task: "loading", done, total, unit: Unit::Bytes });
        }
        self.check_unchanged()?;
        Ok(Weights { slots })
    }
}
