//! Checking a request's tensors against its settings and its model.

use super::recipe::Recipe;
use crate::error::{Error, Result, invalid, require};
use crate::pipelines::{ImageInput, Pipeline};
use crate::rollout::request::{Fields, MASK, PICTURES, Side, check_values, is_picture};
use crate::rollout::{Array, Arrays};

fn unknown(recipe: &Recipe, tensor: &str) -> Error {
    let conditions = recipe.conditions.join(",");
    invalid!(
        "unknown tensor {tensor}; this model takes initial_latents, step_noise, image and {{conditions,negative}}.{{{conditions}}}"
    )
}

/// Of a rollout, which has no others.
pub fn check_request(recipe: &Recipe, tensors: &Arrays) -> Result<()> {
    let latent = |leading: &[usize]| [leading, &recipe.latent_shape].concat();
    for (name, array) in tensors {
        let shapes = match name.as_str() {
            "initial_latents" => vec![latent(&[recipe.rows]), latent(&[recipe.groups()])],
            "step_noise" => vec![latent(&[recipe.rows, recipe.request.sde_steps().len()])],
            _ if Side::of(name).is_some() || is_picture(name) => vec![array.shape().to_vec()],
            _ => return Err(unknown(recipe, name)),
        };
        let fits = shapes.iter().any(|shape| shape == array.shape());
        require!(
            fits,
            "tensor {name} has shape {:?}, but the request needs {:?}",
            array.shape(),
            shapes[0]
        );
        check_values(name, array)?;
    }
    if let Some(latents) =
        tensors.get("initial_latents").filter(|latents| latents.shape()[0] == recipe.rows)
    {
        let first_sibling = |row: usize| row - row % recipe.request.group_size();
        let shared =
            || (0..recipe.rows).all(|row| latents.at(&[row]) == latents.at(&[first_sibling(row)]));
        require!(
            recipe.request.shared_noise != Some(true) || shared(),
            "shared_noise is set, but initial_latents differ between siblings"
        );
    }
    Ok(())
}

/// `axes` are one group's. An axis that is `None` may have any length, and is called `free`.
fn check_shape(
    recipe: &Recipe,
    name: &str,
    array: &Array,
    axes: &[Option<usize>],
    free: &str,
) -> Result<()> {
    let needed = [&[Some(recipe.groups())], axes].concat();
    let fits = array.shape().len() == needed.len()
        && array
            .shape()
            .iter()
            .zip(&needed)
            .all(|(&size, needed)| needed.map_or(size > 0, |needed| needed == size));
    let described: Vec<String> =
        needed.iter().map(|axis| axis.map_or(free.to_owned(), |size| size.to_string())).collect();
    require!(
        fits,
        "tensor {name} has shape {:?}, but the request needs [{}]",
        array.shape(),
        described.join(", ")
    );
    Ok(())
}

/// Returns the most text tokens that an evaluation can have.
pub fn check_conditions(recipe: &Recipe, pipeline: &Pipeline, tensors: &Arrays) -> Result<usize> {
    let is_unknown = |name: &&String| {
        Side::of(name).is_some_and(|(_, condition)| !recipe.conditions.contains(&condition))
    };
    tensors.keys().find(is_unknown).map_or(Ok(()), |name| Err(unknown(recipe, name)))?;
    let mut most = pipeline.defaults.extra_tokens + recipe.request.max_sequence_length.unwrap_or(0);
    for side in [Side::Positive, Side::Negative].into_iter().filter(|side| side.is_given(tensors)) {
        let mut tokens = None;
        for (condition, axes) in &pipeline.conditions {
            let name = side.tensor(condition);
            let array = tensors
                .get(&name)
                .ok_or_else(|| invalid!("tensor {name} is missing beside the other conditions"))?;
            check_shape(
                recipe,
                &name,
                array,
                &axes.iter().map(|axis| axis.or(tokens)).collect::<Vec<_>>(),
                "tokens",
            )?;
            tokens = tokens
                .or(axes.iter().position(Option::is_none).map(|axis| array.shape()[axis + 1]));
            let is_blank = |group: usize| !array.at(&[group]).values().contains(&1.0);
            require!(
                *condition != MASK || !(0..recipe.groups()).any(is_blank),
                "tensor {name} hides all of a prompt"
            );
        }
        most = most.max(tokens.unwrap_or(0));
    }
    Ok(most)
}

/// Returns how many pictures each group has, and settles the strength.
pub fn count_pictures(
    request: &mut Fields,
    pipeline: &Pipeline,
    tensors: &Arrays,
) -> Result<usize> {
    let is_given = |names: &[&str; 2]| names.iter().any(|name| tensors.contains_key(*name));
    let count = PICTURES.iter().take_while(|names| is_given(names)).count();
    if let Some([stray, _]) = PICTURES[count..].iter().find(|names| is_given(names)) {
        return Err(invalid!("tensor {stray} is given without {}", PICTURES[count][0]));
    }
    pipeline.check_image_count(count)?;
    let allows_init_image = pipeline.defaults.image.allows_init_image();
    if count > 0 && allows_init_image {
        let strength = *request.strength.get_or_insert(1.0);
        require!(
            strength > 0.0 && strength <= 1.0,
            "strength must be above 0 and at most 1, not {strength}"
        );
    } else if request.strength.take().is_some_and(|strength| strength != 1.0) {
        return Err(invalid!(
            "`strength` {}",
            if allows_init_image {
                "needs an image"
            } else {
                "applies only to models of still pictures"
            }
        ));
    }
    Ok(count)
}

/// Returns how many tokens the pictures add to the latent's own.
pub fn check_pictures(recipe: &Recipe, pipeline: &Pipeline, tensors: &Arrays) -> Result<usize> {
    let (geometry, mut tokens) = (pipeline.geometry, 0);
    for (number, [picture, latent]) in PICTURES[..recipe.pictures].iter().enumerate() {
        let is_reference = pipeline.defaults.image == ImageInput::Reference;
        let is_free = is_reference && !(number == 0 && recipe.starts_from_picture);
        let mut own_tokens = 0;
        if let Some(array) = tensors.get(*picture) {
            let [height, width] =
                [1, 2].map(|axis| Some(recipe.pixel_shape[axis]).filter(|_| !is_free));
            check_shape(recipe, picture, array, &[height, width, Some(3)], "any")?;
            let shape = geometry.latent_shape(array.shape()[2], array.shape()[1], 1);
            own_tokens = geometry
                .num_tokens(&shape.map_err(|error| error.within(format!("tensor {picture}")))?);
        }
        if let Some(array) = tensors.get(*latent) {
            let exact = || recipe.latent_shape.iter().copied().map(Some).collect();
            let axes = if is_reference && !is_free {
                exact()
            } else {
                pipeline.image_latent_shape(&recipe.latent_shape)
            };
            check_shape(recipe, latent, array, &axes, "any")?;
            own_tokens = geometry.num_tokens(&array.shape()[1..]);
        }
        tokens += if is_reference { own_tokens } else { 0 };
    }
    Ok(tokens)
}
