// 3×3 convolution as an implicit matrix product: patches are gathered straight into shared memory,
// so there is no workspace. A block makes 128 outputs of 128 pixels, and each warp a quarter.

#include "tiles.cuh"

constexpr int SIDE = 128, DEPTH = 64, STAGES = 3;
// The finished sums are staged as f32, padded to spread a fragment's rows over the banks.
constexpr int STAGING_STRIDE = SIDE + 8;

struct ConvArguments {
    // [height, width, inputs], and [outputs, 3, 3, inputs].
    const bf16 *x, *filter;
    const bf16* bias;
    Rows residual, output;
    int height, width;
    // Inputs are a multiple of 8, so a chunk never straddles two taps.
    int inputs, outputs;
};

using ConvTile = Tile<DEPTH>;
constexpr int PASSES = SIDE / ConvTile::PASS_ROWS;

// What one thread copies: the same chunk of PASSES pixels and of as many filters.
struct Gatherer {
    const bf16 *pixel, *filter;
    // A bit for each pass: whether its pixel has a neighbour on that side, and its filter exists.
    u32 above = 0, level = 0, below = 0, left = 0, right = 0, filters = 0;

    DEVICE Gatherer(const ConvArguments& a, i64 first_pixel, int first_output) {
        first_pixel += ConvTile::own_row();
        first_output += ConvTile::own_row();
        pixel = a.x + first_pixel * a.inputs;
        filter = a.filter + i64(first_output) * (9 * a.inputs);
        for (int pass = 0; pass < PASSES; pass++) {
            const i64 own = first_pixel + pass * ConvTile::PASS_ROWS;
            const int y = own / a.width, x = own % a.width;
            above |= (y > 0 && y < a.height) << pass;
            level |= (y < a.height) << pass;
            below |= (y + 1 < a.height) << pass;
            left |= (x > 0) << pass;
            right |= (x + 1 < a.width) << pass;
            filters |= (first_output + pass * ConvTile::PASS_ROWS < a.outputs) << pass;
        }
    }

    DEVICE void fetch(const ConvArguments& a, ConvTile stage, int step) const {
        const int depth = step * DEPTH + 8 * stage.own_chunk();
        const int tap = depth / a.inputs, down = tap / 3 - 1, across = tap % 3 - 1;
        const u32 rows = down < 0 ? above : down == 0 ? level : down == 1 ? below : 0;
        const u32 inside = rows & (across < 0 ? left : across > 0 ? right : ~0u);
        const u32 wanted = tap < 9 ? filters : 0;
        const bf16* from = pixel + (i64(down) * a.width + across - tap) * a.inputs + depth;
        const i64 pass_stride = stage.PASS_ROWS * i64(a.inputs);
        bf16* to = stage.at(stage.own_row(), stage.own_chunk());
        UNROLLED (int pass = 0; pass < PASSES; pass++, to += stage.PASS_ROWS * DEPTH) {
            copy_async(to, from + pass * pass_stride, inside >> pass & 1);
            copy_async(to + SIDE * DEPTH, filter + depth + 9 * pass * pass_stride,
                       wanted >> pass & 1);
        }
    }
};

KERNEL(conv3x3, ConvArguments, TILE_THREADS) {
    // Blocks that read the same pixels are neighbours, and find them in L2.
    const int across = (a.outputs + SIDE - 1) / SIDE, steps = (9 * a.inputs + DEPTH - 1) / DEPTH;
    const i64 first_pixel = i64(blockIdx.x / across) * SIDE;
    const int first_output = blockIdx.x % across * SIDE;
    const int own_row = warp() / 2 * (SIDE / 2), own_column = warp() % 2 * (SIDE / 2);
    const auto stage = [](int step) {
        return ConvTile{shared_memory<bf16>()}.after(step % STAGES * 2 * SIDE);
    };
    const Gatherer gatherer(a, first_pixel, first_output);
    const auto fetch = [&](int step) {
        if (step < steps) gatherer.fetch(a, stage(step), step);
        commit_copies();
    };

    float sums[SIDE / 32][SIDE / 16][4] = {};
    for (int step = 0; step < STAGES - 1; step++) fetch(step);
    for (int step = 0; step < steps; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads();  // This step's stage is here, and the last step's is done with.
        fetch(step + STAGES - 1);
        multiply_tiles(sums, stage(step).after(own_row), stage(step).after(SIDE + own_column));
    }

    __syncthreads();
    float* staging = shared_memory<float>();
    stage_sums(sums, staging + own_row * STAGING_STRIDE + own_column, STAGING_STRIDE);
    __syncthreads();
    using Pass = Tile<SIDE>;
    const int output = first_output + 8 * Pass::own_chunk(), count = a.outputs - output;
    if (count <= 0) return;
    const Eight bias = load(a.bias + output, count);
    for (int row = Pass::own_row(); row < SIDE; row += Pass::PASS_ROWS) {
        const i64 pixel = first_pixel + row;
        if (pixel >= i64(a.height) * a.width) return;
        Eight y = load(staging + row * STAGING_STRIDE + 8 * Pass::own_chunk(), 8);
        y += bias;
        if (a.residual) y += load(a.residual[pixel] + output, count);
        store(a.output[pixel] + output, count, y);
    }
}
