//! Checksums of the loaded weights, for a trainer to compare with its own.

use crate::error::{Result, invalid};
use crate::executor::Executor;
use crate::weights::{ChecksumKind, fingerprint, tensor_checksum};

/// One for each of the named components, or for each of all.
pub fn component_checksums(
    executor: &Executor,
    names: Option<&[String]>,
) -> Result<Vec<(&'static str, String)>> {
    executor.runner.weights.check_complete()?;
    let catalog = &executor.runner.weights.catalog;
    let gather = |index| executor.gather_parameter(index);
    let components = catalog.select_components(names)?.into_iter();
    components.map(|component| Ok((component.name, catalog.checksum(component, gather)?))).collect()
}

/// `None` if the component has no such parameter.
pub fn parameter_checksum(
    executor: &Executor,
    component: &str,
    name: &str,
    kind: ChecksumKind,
) -> Result<Option<String>> {
    let weights = &executor.runner.weights;
    weights.check_complete()?;
    let component = weights.catalog.component(component)?;
    let published_name = (component.published_name)(name);
    let Some(index) = published_name.and_then(|name| weights.catalog.find(component, &name)) else {
        return Ok(None);
    };
    let spec = &weights.catalog.entries[index].spec;
    if let Some(quantization) = spec.quantization {
        return Err(invalid!(
            "{name} is kept in {quantization}, so no checksum of a sent tensor can match it"
        ));
    }
    Ok(Some(match kind {
        ChecksumKind::Bytes => tensor_checksum(spec, &executor.gather_parameter(index)?)?,
        ChecksumKind::Fingerprint => fingerprint(spec, &executor.word_sums(index)?),
    }))
}
