// A batch-invariant GEMM on tensor cores: a row's bits do not depend on the other rows. Each output
// accumulates K sixteen at a time, in order, whatever the tile. Small tiles give a few rows
// enough blocks to run at the speed of memory.

#include "activation.cuh"
#include "tiles.cuh"

constexpr int MAX_GROUPS = 128;

struct GemmArguments {
    // Rows of inputs and of weights are 16-byte aligned, and `inputs` is a multiple of 8.
    Rows x, output, residual;
    MixedRows gate;
    const bf16* bias;
    // f32 [rows, outputs]: what is added to the scaled accumulators, and the output if it is f32.
    const float* addend;
    float* output_f32;
    // For a grouped GEMM: each group's number of rows, and its list of them, which has room for
    // `rows`.
    const u32 *counts, *lists;
    int rows, inputs, outputs;
    // This many rows of the result come from each row of x.
    int rows_per_input;
    Activation activation;
    float scale;
    const bf16* weights[MAX_GROUPS];
};

DEVICE void gemm_epilogue(const GemmArguments& a, i64 row, int column, Vec8 y) {
    const int count = a.outputs - column;
    const i64 at = row * a.outputs + column;
    UNROLLED (int i = 0; i < 8; i++) y[i] *= a.scale;
    if (a.addend) y += load(a.addend + at, count);
    if (a.bias) y += load(a.bias + column, count);
    activate(y, a.activation);
    if (a.gate) y *= a.gate.read(row, column, count);
    if (a.residual) y += load(a.residual[row] + column, count);
    a.output_f32 ? store(a.output_f32 + at, count, y) : store(a.output[row] + column, count, y);
}

// A block makes a TILE × TILE square, and each warp a quarter of it.
template <int TILE, int BLOCK_K>
DEVICE void gemm(const GemmArguments& a) {
    using Stage = Tile<BLOCK_K>;
    constexpr int NUM_STAGES = 3, ROWS_PER_THREAD = TILE / Stage::PASS_ROWS, STRIDE = TILE + 8;
    const int rows = a.counts ? a.counts[blockIdx.z] : a.rows;
    const int steps = (a.inputs + BLOCK_K - 1) / BLOCK_K;
    const int first_output = blockIdx.y * TILE;
    const int warp_row = warp() / 2 * (TILE / 2), warp_column = warp() % 2 * (TILE / 2);
    const auto listed = [&](int at) {
        return a.lists ? int(a.lists[i64(blockIdx.z) * a.rows + at]) : at;
    };
    const auto stage = [](int step) {
        return Stage{shared_memory<bf16>()}.after(step % NUM_STAGES * 2 * TILE);
    };
    const bf16* weight = a.weights[blockIdx.z];

    for (int first = blockIdx.x * TILE; first < rows; first += gridDim.x * TILE) {
        int sources[ROWS_PER_THREAD];
        UNROLLED (int pass = 0; pass < ROWS_PER_THREAD; pass++) {
            const int at = first + Stage::thread_row() + pass * Stage::PASS_ROWS;
            sources[pass] = at < rows ? listed(at) / a.rows_per_input : -1;
        }
        const auto fetch = [&](int step) {
            const int input = step * BLOCK_K + 8 * Stage::thread_chunk();
            UNROLLED (int pass = 0; pass < ROWS_PER_THREAD; pass++) {
                if (step >= steps) break;
                const int row = Stage::thread_row() + pass * Stage::PASS_ROWS,
                          output = first_output + row;
                cp_async(stage(step).at(row, Stage::thread_chunk()), a.x[sources[pass]] + input,
                           sources[pass] >= 0 && input < a.inputs);
                cp_async(stage(step).at(TILE + row, Stage::thread_chunk()),
                           weight + i64(output) * a.inputs + input,
                           output < a.outputs && input < a.inputs);
            }
            cp_async_commit();
        };

        float acc[TILE / 32][TILE / 16][4] = {};
        for (int step = 0; step < NUM_STAGES - 1; step++) fetch(step);
        for (int step = 0; step < steps; step++) {
            cp_async_wait<NUM_STAGES - 2>();
            __syncthreads();  // This step's stage is here, and the last step's is done with.
            fetch(step + NUM_STAGES - 1);
            if (first + warp_row < rows && first_output + warp_column < a.outputs) {
                warp_gemm(acc, stage(step).after(warp_row),
                               stage(step).after(TILE + warp_column), a.inputs - step * BLOCK_K);
            }
        }

        __syncthreads();
        float* staging = shared_memory<float>();
        store_acc(acc, staging + warp_row * STRIDE + warp_column, STRIDE);
        __syncthreads();
        using Pass = Tile<TILE>;
        const int column = 8 * Pass::thread_chunk();
        for (int row = Pass::thread_row(); row < TILE; row += Pass::PASS_ROWS) {
            if (first + row >= rows || first_output + column >= a.outputs) break;
            gemm_epilogue(a, listed(first + row), first_output + column,
                           load(staging + row * STRIDE + column, 8));
        }
        __syncthreads();  // The next rows' stages take the same memory.
    }
}

KERNEL(gemm_small, GemmArguments, TILE_THREADS) { gemm<32, 256>(a); }
KERNEL(gemm_large, GemmArguments, TILE_THREADS) { gemm<128, 64>(a); }

struct GemmF32Arguments {
    // All are contiguous. `bias` and `addend` may be absent.
    const float *x, *weight, *bias, *addend;
    float* output;
    int rows, inputs, outputs;
    Activation activation;
};

// For the few layers whose weights stay in f32, which see a row or two. A warp makes one output.
KERNEL(gemm_f32, GemmF32Arguments, THREADS) {
    const i64 total = i64(a.rows) * a.outputs, wanted = grid_thread() / 32;
    // Warps past the end repeat the last output, because shuffles need the whole warp.
    const i64 at = wanted < total ? wanted : total - 1;
    const float *x = a.x + at / a.outputs * a.inputs, *weight = a.weight + at % a.outputs * a.inputs;
    float sum = 0;
    for (int input = 8 * (threadIdx.x % 32); input < a.inputs; input += 8 * 32) {
        const Vec8 left = load(x + input, a.inputs - input);
        const Vec8 right = load(weight + input, a.inputs - input);
        UNROLLED (int i = 0; i < 8; i++) sum = fmaf(left[i], right[i], sum);
    }
    Vec8 y = {{warp_reduce_sum<32>(sum)}};
    if (a.addend) y[0] += a.addend[at];
    if (a.bias) y[0] += a.bias[at % a.outputs];
    activate(y, a.activation);
    if (wanted == at && threadIdx.x % 32 == 0) a.output[at] = y[0];
}
