// Widens a quantized matrix, or some of its rows, to bf16.

#include "quantized.cuh"

struct DequantizeArguments {
    const u8* weight;
    // The row of the weight for each row of the output. It may be absent.
    const u32* index;
    Rows output;
    Quantization quantization;
    int rows, width;
    // The size of ConvRot's Hadamard matrix, or 1.
    int rotation;
};

// The values at each index xor MASK, where a warp's lanes hold eight neighbours each.
template <int MASK>
DEVICE Vec8 partners(const Vec8& x) {
    Vec8 y;
    UNROLLED (int i = 0; i < 8; i++) {
        y[i] = MASK < 8 ? x[i ^ MASK % 8] : shuffle_xor(x[i ^ MASK % 8], MASK / 8);
    }
    return y;
}

// One factor of the Kronecker power: ½ everywhere, but −½ on the anti-diagonal.
template <int STEP>
DEVICE void rotate(Vec8& x, int size) {
    if (STEP >= size) return;
    const Vec8 one = partners<STEP>(x), two = partners<2 * STEP>(x), three = partners<3 * STEP>(x);
    UNROLLED (int i = 0; i < 8; i++) x[i] = 0.5f * (x[i] + one[i] + two[i] - three[i]);
}

KERNEL(dequantize_rows, DequantizeArguments, THREADS) {
    const GridIndex at(a.width);
    // Threads past the end repeat the last row, because shuffles need the whole warp.
    const i64 row = at.row < a.rows ? at.row : a.rows - 1;
    const u8* bytes = a.weight + (a.index ? a.index[row] : row) * a.quantization.row_bytes;
    const u8* block = bytes + a.quantization.block_offset(at.column);
    Vec8 x = dequantize(a.quantization.type, block, at.column);
    rotate<1>(x, a.rotation);
    rotate<4>(x, a.rotation);
    rotate<16>(x, a.rotation);
    rotate<64>(x, a.rotation);
    const float scale = a.quantization.scale(bytes, at.column);
    UNROLLED (int i = 0; i < 8; i++) x[i] *= scale;
    if (at.row < a.rows) store(a.output[row] + at.column, at.count, x);
}
