// The part of an epilogue that cuBLASLt cannot fuse: residual + gate · activation(x + bias).

#include "activation.cuh"

struct ElementwiseArguments {
    // The output may be x itself.
    Rows x, output, bias, residual;
    MixedRows gate;
    i64 rows;
    int width;
    Activation activation;
};

template <bool ALIGNED>
DEVICE void apply_elementwise(const ElementwiseArguments& a) {
    const GridIndex at(a.width);
    if (at.row >= a.rows) return;
    // An absent operand reads x again, so that all loads are under way together.
    const auto read = [&](const Rows& rows) {
        return load<ALIGNED>((rows ? rows : a.x)[at.row] + at.column, at.count);
    };
    const Vec8 bias = read(a.bias), residual = read(a.residual);
    Vec8 y = read(a.x);
    const Vec8 gate = a.gate ? a.gate.read<ALIGNED>(at.row, at.column, at.count) : Vec8{};
    if (a.bias) y += bias;
    activate(y, a.activation);
    if (a.gate) y *= gate;
    if (a.residual) y += residual;
    store<ALIGNED>(a.output[at.row] + at.column, at.count, y);
}

KERNEL(elementwise, ElementwiseArguments, THREADS) {
    const bool aligned = all_aligned(a.width, a.x, a.output, a.bias, a.gate, a.residual);
    aligned ? apply_elementwise<true>(a) : apply_elementwise<false>(a);
}
