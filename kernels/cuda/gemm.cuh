// The arguments and the epilogue of our GEMMs.
#pragma once

#include "activation.cuh"
#include "quantized.cuh"
#include "tiles.cuh"

constexpr int MAX_LAYERS = 3, MAX_WEIGHTS = 128;

struct GemmLayer {
    // Rows of inputs and of weights are 16-byte aligned.
    Rows x, output;
    // f32 [rows, outputs]: the output if it is f32, and what is added to the scaled accumulators.
    float* output_f32;
    const float* addend;
    // The accumulators are multiplied by one more than `magnitude`. Either may be absent.
    const bf16 *bias, *magnitude;
    int outputs;
    float scale;
    // For `gemm_quantized`.
    Quantization quantization;
};

struct GemmArguments {
    // The grid's y runs through the tiles of each in turn.
    GemmLayer layers[MAX_LAYERS];
    Rows residual;
    MixedRows gate;
    // For a grouped GEMM: each group's number of rows, and its list of them, which has room for
    // `rows`.
    const u32 *counts, *lists;
    // `inputs` is a multiple of 8.
    int rows, inputs, layer_count;
    // Whether there is one output: the first layer's, activated, times the second's.
    int is_gated;
    // The outputs that a block makes, which may be fewer than its tile holds.
    int block_outputs;
    // This many rows of the result come from each row of x.
    int rows_per_input;
    Activation activation;
    // [group, layer].
    const bf16* weights[MAX_WEIGHTS];
};

// A layer's output before its activation, given its accumulators.
DEVICE Vec8 biased(const GemmLayer& layer, i64 row, int column, int count, const float* sums) {
    Vec8 y = load<true>(sums, 8);
    UNROLLED (int i = 0; i < 8; i++) y[i] *= layer.scale;
    if (layer.magnitude) {
        combine(y, load(layer.magnitude + column, count),
                [](float sum, float magnitude) { return sum * (1 + magnitude); });
    }
    if (layer.addend) y += load(layer.addend + row * layer.outputs + column, count);
    if (layer.bias) y += load(layer.bias + column, count);
    return y;
}

DEVICE void gemm_epilogue(const GemmArguments& a, const GemmLayer& layer, i64 row, int column,
                          int count, const float* sums, const float* second_sums) {
    Vec8 y = biased(layer, row, column, count, sums);
    activate(y, a.activation);
    if (a.is_gated) {
        // Rounded as it would be if it had a launch of its own.
        combine(y, biased(a.layers[1], row, column, count, second_sums),
                [](float gate, float up) { return gate * round_to(BF16, up); });
    }
    if (a.gate) y *= a.gate.read(row, column, count);
    if (a.residual) y += load(a.residual[row] + column, count);
    layer.output_f32 ? store(layer.output_f32 + row * layer.outputs + column, count, y)
                     : store(layer.output[row] + column, count, y);
}

// The outputs that a block makes, and the rows of its group.
struct GemmBlock {
    const GemmArguments& a;
    int layer = 0, first_output, outputs, rows;

    DEVICE explicit GemmBlock(const GemmArguments& a) : a(a) {
        first_output = blockIdx.y * a.block_outputs;
        for (; first_output >= a.layers[layer].outputs; layer++) {
            const int blocks = (a.layers[layer].outputs + a.block_outputs - 1) / a.block_outputs;
            first_output -= blocks * a.block_outputs;
        }
        const int left = a.layers[layer].outputs - first_output;
        outputs = left < a.block_outputs ? left : a.block_outputs;
        rows = a.counts ? a.counts[blockIdx.z] : a.rows;
    }

    DEVICE int listed(int at) const {
        return a.lists ? int(a.lists[i64(blockIdx.z) * a.rows + at]) : at;
    }
    // Row 0 stands in for those past the end, which are not read.
    DEVICE const bf16* input(int at) const {
        return a.layers[layer].x[at >= rows ? 0 : a.lists ? listed(at) / a.rows_per_input : at];
    }

    // Finishes the rows from `first` on, whose accumulators are in shared memory.
    template <int ROWS, int COLUMNS, int BLOCK_THREADS>
    DEVICE void finish(int first) const {
        const int chunks = (outputs + 7) / 8;
#pragma unroll 1
        for (int at = threadIdx.x; at < ROWS * chunks; at += BLOCK_THREADS) {
            const int row = at / chunks, column = at % chunks * 8;
            if (first + row >= rows) break;
            const float* sums = shared_memory<float>() + row * (COLUMNS + 8) + column;
            gemm_epilogue(a, a.layers[layer], listed(first + row), first_output + column,
                          outputs - column, sums, sums + COLUMNS / 2);
        }
    }
};
