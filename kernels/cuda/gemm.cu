// A batch-invariant GEMM on tensor cores: a row's bits do not depend on the other rows. Each output
// accumulates K sixteen at a time, in order, whatever the tile. The sum is never split: a few rows
// reach the speed of memory through narrow tiles, deep pipelines and several layers in one launch.

#include "gemm.cuh"

// A block's tile has ROWS rows of x and COLUMNS rows of weights. Its warps go in twos, which share
// their rows and halve the columns. In a gated GEMM each layer has one of the halves.
//
// With 16 rows, two warps multiply and the other two load, since the MMAs of one sum wait for each
// other and leave no time to spare.
template <int ROWS, int COLUMNS, int BLOCK_K, int NUM_STAGES, int BLOCK_THREADS = TILE_THREADS>
DEVICE void gemm(const GemmArguments& a) {
    using Stage = Tile<BLOCK_K>;
    constexpr int WARP_ROWS = ROWS > 16 ? ROWS / (BLOCK_THREADS / 64) : 16;
    constexpr int HALF = COLUMNS / 2, STRIDE = COLUMNS + 8;
    constexpr int LOADERS = ROWS > 16 ? BLOCK_THREADS : BLOCK_THREADS / 2;
    constexpr int PASS_ROWS = LOADERS / Stage::CHUNKS, ROWS_PER_THREAD = ROWS / PASS_ROWS;
    const bool is_loader = threadIdx.x + LOADERS >= BLOCK_THREADS;
    const int thread_row = threadIdx.x % LOADERS / Stage::CHUNKS;
    const int steps = (a.inputs + BLOCK_K - 1) / BLOCK_K;
    const int warp_row = warp() / 2 * WARP_ROWS, warp_column = warp() % 2 * HALF;
    const auto stage = [](int step) {
        return Stage{shared_memory<bf16>()}.after(step % NUM_STAGES * (ROWS + COLUMNS));
    };

    const GemmBlock block(a);
    const int rows = block.rows, outputs = block.outputs;
    const int second_outputs = a.is_gated ? outputs : outputs - HALF;
    const int thread_outputs[2] = {outputs - thread_row, second_outputs - thread_row};
    const int weight = blockIdx.z * a.layer_count + block.layer;
    const int thread_input = 8 * Stage::thread_chunk();
    const i64 offset = i64(block.first_output + thread_row) * a.inputs + thread_input;
    const bf16* second_weight =
        a.is_gated ? a.weights[weight + 1] : a.weights[weight] + i64(HALF) * a.inputs;
    const bf16* weights[2] = {a.weights[weight] + offset, second_weight + offset};
    const i64 pass_stride = i64(PASS_ROWS) * a.inputs;

    for (int first = blockIdx.x * ROWS; first < rows; first += gridDim.x * ROWS) {
        const bf16* sources[ROWS_PER_THREAD];
        UNROLLED (int pass = 0; pass < ROWS_PER_THREAD; pass++) {
            sources[pass] = block.input(first + thread_row + pass * PASS_ROWS) + thread_input;
        }
        const int thread_rows = rows - first - thread_row;
        const auto fetch = [&](int step) {
            const u32 input = step * BLOCK_K;
            const bool is_in_row = input + thread_input < u32(a.inputs);
            // What does not exist is zero. A branch would have each copy work out its own address.
            const auto copy = [&](int row, const bf16* from, bool exists) {
                cp_async(stage(step).at(thread_row, Stage::thread_chunk(), row, 0), from,
                         is_in_row & exists);
            };
            if (is_loader && step < steps) {
                UNROLLED (int half = 0; half < 2; half++) {
                    const bf16* from = weights[half] + input;
                    UNROLLED (int row = 0; row < HALF; row += PASS_ROWS) {
                        if (row + PASS_ROWS > HALF && row + thread_row >= HALF) break;
                        copy(ROWS + half * HALF + row, from, row < thread_outputs[half]);
                        from += pass_stride;
                    }
                }
                UNROLLED (int pass = 0; pass < ROWS_PER_THREAD; pass++) {
                    const int row = pass * PASS_ROWS;
                    copy(row, sources[pass] + input, row < thread_rows);
                }
            }
            cp_async_commit();
        };

        const bool has_work = warp_row < ROWS && first + warp_row < rows &&
                              (warp_column == 0 || second_outputs > 0);
        float acc[WARP_ROWS / 16][HALF / 8][4] = {};
#pragma unroll 1
        for (int step = 0; step < NUM_STAGES - 1; step++) fetch(step);
        for (int step = 0; step < steps; step++) {
            cp_async_wait<NUM_STAGES - 2>();
            __syncthreads();  // This step's stage is here, and the last step's is done with.
            fetch(step + NUM_STAGES - 1);
            if (has_work) {
                warp_gemm(acc, stage(step).after(warp_row), stage(step).after(ROWS + warp_column),
                          a.inputs - step * BLOCK_K);
            }
        }

        __syncthreads();
        float* staging = shared_memory<float>();
        if (has_work) store_acc(acc, staging + warp_row * STRIDE + warp_column, STRIDE);
        __syncthreads();
        block.finish<ROWS, COLUMNS, BLOCK_THREADS>(first);
        __syncthreads();  // The next rows' stages take the same memory.
    }
}

KERNEL(gemm_16, GemmArguments, TILE_THREADS) { gemm<16, 32, 256, 4>(a); }
KERNEL(gemm_32, GemmArguments, TILE_THREADS) { gemm<32, 32, 256, 3>(a); }
KERNEL(gemm_64, GemmArguments, TILE_THREADS) { gemm<64, 64, 128, 3>(a); }
KERNEL(gemm_64_wide, GemmArguments, TILE_THREADS) { gemm<64, 96, 64, 4>(a); }
KERNEL(gemm_128, GemmArguments, TILE_THREADS) { gemm<128, 128, 64, 3>(a); }
KERNEL(gemm_128_wide, GemmArguments, THREADS) { gemm<128, 160, 32, 5, THREADS>(a); }

struct GemmF32Arguments {
    // All are contiguous. `bias`, `addend` and `magnitude` may be absent.
    const float *x, *weight, *bias, *addend;
    const bf16* magnitude;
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
    if (a.magnitude) y[0] *= 1 + to_float(a.magnitude[at % a.outputs]);
    if (a.addend) y[0] += a.addend[at];
    if (a.bias) y[0] += a.bias[at % a.outputs];
    activate(y, a.activation);
    if (wanted == at && threadIdx.x % 32 == 0) a.output[at] = y[0];
}
