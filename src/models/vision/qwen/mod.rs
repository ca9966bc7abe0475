//! The vision towers of Qwen2.5-VL (Bai et al., 2025) and Qwen3-VL, for still images.

mod config;
mod layers;

use candle_core::Result;
use rollflow_kernels::{Span, Tensor};

use super::{ImageFeatures, VisionModel, patch_rows};
use crate::layers::{Embedding, ForwardContext, Linear, Rope};
use crate::models::text::decoder;
use crate::weights::Scope;
pub use config::{Config, QWEN2_5, QWEN3};
use layers::{Block, Merger};

/// For the tower together with its language model.
pub fn published_name(stored: &str) -> Option<String> {
    let name = stored.strip_prefix("model.").unwrap_or(stored);
    if name.starts_with("visual.") {
        Some(name.to_owned())
    } else {
        decoder::published_name(stored)
    }
}

pub struct QwenVision {
    config: Config,
    patch_embed: Linear,
    pos_embed: Option<Embedding>,
    rope: Rope,
    blocks: Vec<Block>,
    merger: Merger,
    /// One for each of `deepstack_visual_indexes`.
    deepstack_mergers: Vec<Merger>,
}

/// The order in which an image's patches go through the tower. Those of one output token are
/// neighbours in it, and so are the tokens of one attention window.
struct Order {
    /// Each patch's row and column.
    patches: Vec<[usize; 2]>,
    windows: Vec<Span>,
    /// Where each output token is in this order, row by row of the image.
    token_places: Vec<u32>,
}

impl Order {
    /// Windows are cut short at the image's edges.
    fn new((rows, columns): (usize, usize), config: &Config) -> Self {
        let merge = config.spatial_merge_size;
        let side = config.window_side().unwrap_or(rows.max(columns));
        let window_of = |token: &usize| (token / columns / side, token % columns / side);
        let mut tokens = Vec::from_iter(0..rows * columns);
        tokens.sort_by_key(window_of);
        let mut order =
            Self { patches: Vec::new(), windows: Vec::new(), token_places: vec![0; tokens.len()] };
        for window in tokens.chunk_by(|one, next| window_of(one) == window_of(next)) {
            let start = order.patches.len();
            for &token in window {
                order.token_places[token] = (order.patches.len() / merge.pow(2)) as u32;
                let [top, left] = [token / columns * merge, token % columns * merge];
                let patch = |index: usize| [top + index / merge, left + index % merge];
                order.patches.extend((0..merge.pow(2)).map(patch));
            }
            order.windows.push(Span::from(start..order.patches.len()));
        }
        order
    }
}

impl QwenVision {
    pub fn new(scope: &Scope, config: &Config) -> Self {
        let Config { hidden_size, patch_size, temporal_patch_size, .. } = *config;
        let scope = scope.at("visual");
        let patch_shape = [hidden_size, 3, temporal_patch_size, patch_size, patch_size];
        let linear =
            if config.is_qwen3() { Linear::with_shape } else { Linear::shaped_without_bias };
        let pos_embed = |count| Embedding::new(scope.at("pos_embed"), count, hidden_size);
        let block = |index| Block::new(&scope.at("blocks").at(index), config);
        let merger =
            |index| Merger::new(&scope.at("deepstack_merger_list").at(index), config, true);
        Self {
            config: config.clone(),
            patch_embed: linear(scope.at("patch_embed.proj"), &patch_shape),
            pos_embed: config.num_position_embeddings.map(pos_embed),
            rope: Rope::with_f32_angles(&[config.head_dim() / 2; 2], config.rope_theta()),
            blocks: (0..config.depth).map(block).collect(),
            merger: Merger::new(&scope.at("merger"), config, false),
            deepstack_mergers: (0..config.deepstack_visual_indexes.len()).map(merger).collect(),
        }
    }

    fn embed(&self, ctx: ForwardContext, image: &Tensor, order: &Order) -> Result<Tensor> {
        let Config { patch_size, temporal_patch_size: frames, .. } = self.config;
        let grid = [image.dim(0)? / patch_size, image.dim(1)? / patch_size];
        let rows = order.patches.iter().map(|[row, column]| (row * grid[1] + column) as u32);
        let patches = ctx.kernels.gather(&patch_rows(image, patch_size)?, &Vec::from_iter(rows))?;
        // A still image stands for each frame of a patch.
        let shape = (order.patches.len(), 3, frames, patch_size.pow(2));
        let repeated = patches.reshape((shape.0, 3, 1, shape.3))?.broadcast_as(shape)?;
        let x =
            self.patch_embed.forward(ctx, &ctx.kernels.activations(&repeated)?.flatten_from(1)?)?;
        let Some(pos_embed) = &self.pos_embed else { return Ok(x) };
        let side = self.config.num_position_embeddings.unwrap_or(0).isqrt();
        let table = ctx.to_host(&pos_embed.lookup(ctx, 0..side.pow(2) as u32)?)?.to_vec2()?;
        let positions = order.patches.iter().flat_map(|&patch| interpolate(&table, patch, grid));
        ctx.kernels.add(&x, &ctx.kernels.upload(&Tensor::vector(positions)?.reshape(x.shape())?)?)
    }
}

/// A patch's embedding from a square table, bilinearly with the corners of the two grids aligned.
fn interpolate(table: &[Vec<f32>], patch: [usize; 2], grid: [usize; 2]) -> Vec<f32> {
    let side = table.len().isqrt();
    let [rows, columns] = [0, 1].map(|axis| {
        let place = (patch[axis] * (side - 1)) as f32 / (grid[axis] - 1).max(1) as f32;
        let before = place as usize;
        [(before, 1.0 - place.fract()), ((before + 1).min(side - 1), place.fract())]
    });
    let mut sum = vec![0.0; table[0].len()];
    for (row, row_weight) in rows {
        for (column, column_weight) in columns {
            for (sum, value) in sum.iter_mut().zip(&table[row * side + column]) {
                *sum += value * (row_weight * column_weight);
            }
        }
    }
    sum
}

impl VisionModel for QwenVision {
    fn forward(&self, ctx: ForwardContext, image: &Tensor) -> Result<ImageFeatures> {
        let config = &self.config;
        let grid = (image.dim(0)? / config.token_side(), image.dim(1)? / config.token_side());
        let order = Order::new(grid, config);
        let positions = order.patches.iter().map(|patch| patch.map(|index| index as isize));
        let cos_sin = self.rope.cos_sin(ctx, positions)?;
        let whole = [Span::from(0..order.patches.len())];
        let merged = |merger: &Merger, x: &Tensor| {
            ctx.to_host(&ctx.kernels.gather(&merger.forward(ctx, x)?, &order.token_places)?)
        };
        let mut x = self.embed(ctx, image, &order)?;
        let mut levels = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let is_full = config.fullatt_block_indexes.contains(&index);
            x = block.forward(ctx, &x, &cos_sin, if is_full { &whole } else { &order.windows })?;
            if config.deepstack_visual_indexes.contains(&index) {
                levels.push(merged(&self.deepstack_mergers[levels.len()], &x)?);
            }
        }
        levels.insert(0, merged(&self.merger, &x)?);
        Ok(ImageFeatures { levels, grid })
    }
}
