//! A request's id and seeds.

use super::fields::RequestFields;
use crate::error::{Result, require, require_field};
use crate::samplers::noise::{self, SEED_LIMIT};

/// More would overflow the 100 MB that a safetensors header may hold.
pub const MAX_SAMPLES: usize = 1 << 20;

pub fn check_group_size(fields: &mut RequestFields) -> Result<usize> {
    let size = *fields.samples_per_prompt.get_or_insert(1);
    require_field!("samples_per_prompt", size > 0, "must be at least 1");
    Ok(size)
}

/// Fills in the id and a seed for each sample, and checks every list of seeds.
pub fn check(fields: &mut RequestFields, num_samples: usize) -> Result<()> {
    if fields.id.is_none() {
        fields.id = Some(format!("{:014x}", noise::random_seed()?));
    }
    if fields.seeds.is_none() {
        let seed = fields.seed.map_or_else(noise::random_seed, Ok)?;
        fields.seed = Some(seed);
        fields.seeds = Some((0..num_samples).map(|row| noise::row_seed(seed, row)).collect());
    }
    check_range("seed", fields.seed.as_slice())?;
    for (name, seeds) in [("seeds", &fields.seeds), ("initial_seeds", &fields.initial_seeds)] {
        let Some(seeds) = seeds else { continue };
        let count = seeds.len();
        require_field!(name, count == num_samples, "has {count} entries for {num_samples} samples");
        check_range(name, seeds)?;
    }
    if let Some(seeds) = &fields.step_seeds {
        let steps = fields.sde_window(0).len();
        let all_have = |count: usize| seeds.iter().all(|row| row.len() == count);
        require_field!(
            "step_seeds",
            seeds.len() == num_samples && (all_have(steps) || all_have(fields.num_sde_steps())),
            "must be {num_samples} lists of {steps}: one for each sample and stochastic step"
        );
        seeds.iter().try_for_each(|row| check_range("step_seeds", row))?;
    }
    Ok(())
}

fn check_range(field: &str, seeds: &[u64]) -> Result<()> {
    let largest = seeds.iter().max().unwrap_or(&0);
    require!(field = field, *largest < SEED_LIMIT, "seeds must be below 2^63, unlike {largest}");
    Ok(())
}

/// Under `shared_noise`, each sample starts from the seed of its group's first.
pub fn share_initial_noise(fields: &mut RequestFields) -> Result<()> {
    if !*fields.shared_noise.get_or_insert(false) {
        return Ok(());
    }
    let size = fields.group_size();
    let seeds = fields.seeds.as_deref().unwrap_or_default();
    let firsts = || (0..seeds.len()).map(|row| seeds[row - row % size]).collect();
    let initial = fields.initial_seeds.get_or_insert_with(firsts);
    let is_shared = initial.chunks(size).all(|group| group.iter().all(|seed| *seed == group[0]));
    require_field!("shared_noise", is_shared, "is set, but initial_seeds differ within a group");
    Ok(())
}
