// Layer and RMS norm, with modulation or RoPE. A run of lanes takes each row, and
// finds it in L1 after the first pass.

#include "activation.cuh"

struct NormArguments {
    Rows x, output;
    MixedRows shift, scale, weight, bias;
    // A cosine and a sine for each pair of columns: [tokens, head_dim].
    const float* cos_sin;
    i64 rows, first_row;
    int width, head_dim, rows_per_token;
    int subtract_mean;
    Activation activation;
    float eps;
};

DEVICE void rotate(Vec8& y, const NormArguments& a, i64 row, int column) {
    const float* token = a.cos_sin + (a.first_row + row) / a.rows_per_token * a.head_dim;
    Vec8 cos_sin;
    if (a.head_dim % 8 == 0) {
        cos_sin = load(token + column % a.head_dim, 8);
    } else {
        UNROLLED (int i = 0; i < 8; i++) cos_sin[i] = token[(column + i) % a.head_dim];
    }
    UNROLLED (int i = 0; i < 8; i += 2) {
        const float real = y[i], imaginary = y[i + 1];
        y[i] = fmaf(real, cos_sin[i], -imaginary * cos_sin[i + 1]);
        y[i + 1] = fmaf(real, cos_sin[i + 1], imaginary * cos_sin[i]);
    }
}

template <int LANES, bool ALIGNED>
DEVICE void normalize(const NormArguments& a) {
    // Threads past the last row repeat it, because shuffles need the whole warp.
    const i64 index = grid_thread() / LANES, row = index < a.rows ? index : a.rows - 1;
    const int first = 8 * (threadIdx.x % LANES);
    const bf16* x = a.x[row];

    float mean = 0;
    if (a.subtract_mean) {
#pragma unroll 4
        for (int column = first; column < a.width; column += 8 * LANES) {
            const Vec8 values = load<ALIGNED>(x + column, a.width - column);
            UNROLLED (int i = 0; i < 8; i++) mean += values[i];
        }
        mean = warp_reduce_sum<LANES>(mean) / a.width;
    }
    float squares = 0;
#pragma unroll 4
    for (int column = first; column < a.width; column += 8 * LANES) {
        const Vec8 values = load<ALIGNED>(x + column, a.width - column);
        UNROLLED (int i = 0; i < 8; i++) {
            const float centred = ALIGNED || column + i < a.width ? values[i] - mean : 0;
            squares = fmaf(centred, centred, squares);
        }
    }
    const float variance = warp_reduce_sum<LANES>(squares) / a.width;
    // An overflowed variance would pair_cos_sin the row into zeros and hide the fault.
    const float factor = variance < INFINITY ? rsqrtf(variance + a.eps) : NAN;
    if (index != row) return;

#pragma unroll 2
    for (int column = first; column < a.width; column += 8 * LANES) {
        const int count = a.width - column;
        Vec8 y = load<ALIGNED>(x + column, count);
        UNROLLED (int i = 0; i < 8; i++) y[i] = (y[i] - mean) * factor;
        if (a.weight) y *= a.weight.read<ALIGNED>(0, column, count);
        if (a.bias) y += a.bias.read<ALIGNED>(0, column, count);
        if (a.scale) {
            const Vec8 scale = a.scale.read<ALIGNED>(row, column, count);
            const Vec8 shift = a.shift.read<ALIGNED>(row, column, count);
            UNROLLED (int i = 0; i < 8; i++) y[i] = fmaf(y[i], 1 + scale[i], shift[i]);
        }
        activate(y, a.activation);
        if (a.cos_sin) rotate(y, a, row, column);
        store<ALIGNED>(a.output[row] + column, count, y);
    }
}

template <int LANES>
DEVICE void normalize(const NormArguments& a) {
    const bool aligned = all_aligned(a.width, a.x, a.output, a.shift, a.scale, a.weight, a.bias);
    aligned ? normalize<LANES, true>(a) : normalize<LANES, false>(a);
}

KERNEL(norm_heads, NormArguments, THREADS) { normalize<8>(a); }
KERNEL(norm_rows, NormArguments, THREADS) { normalize<32>(a); }

struct RopeArguments {
    Rows x, output;
    const float* cos_sin;
    i64 rows;
    int width, head_dim;
};

// A thread takes one pair, whose columns are half a head apart.
KERNEL(rope_neox, RopeArguments, THREADS) {
    const int pairs = a.width / 2, half = a.head_dim / 2;
    const i64 row = grid_thread() / pairs;
    if (row >= a.rows) return;
    const int pair = grid_thread() % pairs, column = pair / half * a.head_dim + pair % half;
    const float* rope = a.cos_sin + row * a.head_dim + 2 * (pair % half);
    const float real = to_float(a.x[row][column]), imaginary = to_float(a.x[row][column + half]);
    from_float(a.output[row][column], fmaf(real, rope[0], -imaginary * rope[1]));
    from_float(a.output[row][column + half], fmaf(real, rope[1], imaginary * rope[0]));
}
