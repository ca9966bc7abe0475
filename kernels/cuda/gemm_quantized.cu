// `gemm.cu`'s GEMM for few rows and quantized weights, which are widened in shared memory. It has the
// bits of that GEMM on the result of `dequantize.cu`.

#include "gemm.cuh"

KERNEL(gemm_quantized, GemmArguments, TILE_THREADS) {
    constexpr int ROWS = 32, COLUMNS = 32, HALF = COLUMNS / 2, BLOCK_K = 256, NUM_STAGES = 3;
    // Room for a step's bytes of one row in the largest type, from a multiple of 16 on.
    constexpr int RAW_BYTES = 288;
    constexpr int THREADS_PER_ROW = TILE_THREADS / COLUMNS;
    using Stage = Tile<BLOCK_K>;
    const Stage widened{shared_memory<bf16>()};
    const auto x_stage = [&](int step) { return widened.after(COLUMNS + step % NUM_STAGES * ROWS); };
    // Each row of the tile, of x and of weights, has its own threads.
    const int thread_row = threadIdx.x / THREADS_PER_ROW, part = threadIdx.x % THREADS_PER_ROW;
    const auto raw_stage = [&](int step) {
        u8* start = reinterpret_cast<u8*>(widened.after(COLUMNS + NUM_STAGES * ROWS).values);
        return start + (step % NUM_STAGES * COLUMNS + thread_row) * RAW_BYTES;
    };

    const GemmBlock block(a);
    const int steps = (a.inputs + BLOCK_K - 1) / BLOCK_K;
    const int warp_row = warp() / 2 * 16, warp_column = warp() % 2 * HALF;
    const bool is_second = a.is_gated && thread_row >= HALF;
    const int layer = block.layer + is_second, output = thread_row - is_second * HALF;
    const bool has_weights = output < block.outputs;
    const Quantization& quantization = a.layers[layer].quantization;
    const u8* weights = reinterpret_cast<const u8*>(a.weights[blockIdx.z * a.layer_count + layer]) +
                        i64(has_weights ? block.first_output + output : 0) * quantization.row_bytes;
    const auto first_byte = [&](int step) { return quantization.block_offset(step * BLOCK_K) & ~15; };

    for (int first = blockIdx.x * ROWS; first < block.rows; first += gridDim.x * ROWS) {
        const bf16* x = block.input(first + thread_row);
        const auto fetch = [&](int step) {
            if (step < steps) {
                const int start = first_byte(step);
                const int end = quantization.block_offset((step + 1) * BLOCK_K);
                for (int at = start + 16 * part; at < end; at += 16 * THREADS_PER_ROW) {
                    cp_async(raw_stage(step) + at - start, weights + at,
                             has_weights && at < quantization.row_bytes);
                }
                UNROLLED (int chunk = 0; chunk < Stage::CHUNKS; chunk += THREADS_PER_ROW) {
                    const int input = step * BLOCK_K + 8 * (chunk + part);
                    cp_async(x_stage(step).at(thread_row, chunk + part), x + input,
                             first + thread_row < block.rows && input < a.inputs);
                }
            }
            cp_async_commit();
        };

        const bool has_work = first + warp_row < block.rows;
        float acc[1][HALF / 8][4] = {};
#pragma unroll 1
        for (int step = 0; step < NUM_STAGES - 1; step++) fetch(step);
        for (int step = 0; step < steps; step++) {
            cp_async_wait<NUM_STAGES - 2>();
            __syncthreads();  // This step's bytes are here, and the last step is done with.
            fetch(step + NUM_STAGES - 1);
#pragma unroll 1
            for (int chunk = part; chunk < Stage::CHUNKS; chunk += THREADS_PER_ROW) {
                const int input = step * BLOCK_K + 8 * chunk;
                Vec8 values = {};
                if (has_weights && input < a.inputs) {
                    const int offset = quantization.block_offset(input) - first_byte(step);
                    values = dequantize(quantization.type, raw_stage(step) + offset, input);
                    const float scale = quantization.scale(weights, input);
                    UNROLLED (int i = 0; i < 8; i++) values[i] *= scale;
                }
                store<true>(widened.at(thread_row, chunk), 8, values);
            }
            __syncthreads();  // The weights have been widened.
            if (has_work) {
                warp_gemm(acc, x_stage(step).after(warp_row), widened.after(warp_column),
                          a.inputs - step * BLOCK_K);
            }
        }

        __syncthreads();
        constexpr int STRIDE = COLUMNS + 8;
        float* staging = shared_memory<float>() + warp_row * STRIDE + warp_column;
        if (has_work) store_acc(acc, staging, STRIDE);
        __syncthreads();
        block.finish<ROWS, COLUMNS, TILE_THREADS>(first);
        __syncthreads();  // The next rows' stages take the same memory.
    }
}
