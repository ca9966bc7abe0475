// What follows a matrix product and cuBLASLt cannot fuse: residual + gate · activation(x + bias).

#include "activation.cuh"

struct ElementwiseArguments {
    // The output may be x itself.
    Rows x, output, bias, gate, residual;
    i64 rows;
    int width;
    Activation activation;
};

KERNEL(elementwise, ElementwiseArguments, THREADS) {
    const Place at(a.width);
    if (at.row >= a.rows) return;
    const auto read = [&](const Rows& rows) { return load(rows[at.row] + at.column, at.count); };
    Eight y = read(a.x);
    if (a.bias) y += read(a.bias);
    activate(y, a.activation);
    if (a.gate) y *= read(a.gate);
    if (a.residual) y += read(a.residual);
    store(a.output[at.row] + at.column, at.count, y);
}
