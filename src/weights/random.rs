//! Weights for models that have only a configuration, sized so that activations stay near 1.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::plan::{Layout, Parameter};

/// A parameter's values from element `first` on. Each depends only on the name and the element's index.
pub fn values(component: &str, parameter: &Parameter, first: usize) -> impl Iterator<Item = f32> {
    let Parameter { name, shape, layout, .. } = parameter;
    let (centre, spread) = match layout {
        Layout::Vector => {
            let is_scale = ["weight", "gamma", "running_var"].iter().any(|end| name.ends_with(end));
            (if is_scale { 1.0 } else { 0.0 }, 0.25)
        }
        Layout::Embedding => (0.0, 1.0),
        Layout::Matrix | Layout::Filter => {
            (0.0, (shape[1..].iter().product::<usize>() as f32).sqrt().recip())
        }
    };
    let mut hasher = DefaultHasher::new();
    (component, name).hash(&mut hasher);
    let seed = hasher.finish();
    // SplitMix64 (Steele et al., 2014), whose draws can be made in any order.
    (first as u64..).map(move |index| {
        let z = seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        centre + spread * ((z >> 40) as f32 / (1 << 23) as f32 - 1.0)
    })
}
