// Group norm over a whole image, in three launches so that no sum needs an atomic.

#include "activation.cuh"

struct GroupNormArguments {
    Rows x, output;
    const bf16 *weight, *bias;
    // [parts, 2, channels]: Σd and Σd² over pixels part, part + parts and so on, where d is the
    // distance from the first pixel. That keeps a large mean from swamping the variance.
    float* sums;
    // [2, channels]: each channel's mean, and its weight over its deviation.
    float* moments;
    i64 pixels;
    int channels, group_channels, parts;
    float eps;
    Activation activation;
};

template <bool ALIGNED>
DEVICE void sum_part(const GroupNormArguments& a) {
    const GridIndex at(a.channels);
    if (at.row >= a.parts) return;
    const Vec8 pivot = load(a.x[0] + at.column, at.count);
    Vec8 sum = {}, squares = {};
#pragma unroll 4
    for (i64 pixel = at.row; pixel < a.pixels; pixel += a.parts) {
        const Vec8 x = load<ALIGNED>(a.x[pixel] + at.column, at.count);
        UNROLLED (int i = 0; i < 8; i++) {
            sum[i] += x[i] - pivot[i];
            squares[i] = fmaf(x[i] - pivot[i], x[i] - pivot[i], squares[i]);
        }
    }
    float* partial = a.sums + 2 * at.row * a.channels + at.column;
    store(partial, at.count, sum);
    store(partial + a.channels, at.count, squares);
}

KERNEL(group_norm_sum, GroupNormArguments, THREADS) {
    all_aligned(a.channels, a.x) ? sum_part<true>(a) : sum_part<false>(a);
}

// One block for each group.
KERNEL(group_norm_moments, GroupNormArguments, THREADS) {
    const int first = blockIdx.x * a.group_channels;
    double sum = 0, squares = 0;
    for (i64 term = threadIdx.x; term < i64(a.parts) * a.group_channels; term += THREADS) {
        const i64 part = term / a.group_channels, channel = first + term % a.group_channels;
        const double pivot = to_float(a.x[0][channel]);
        const double part_sum = a.sums[2 * part * a.channels + channel];
        sum += part_sum;
        squares += a.sums[(2 * part + 1) * a.channels + channel] + 2 * pivot * part_sum;
        if (part == 0) {
            sum += a.pixels * pivot;
            squares += a.pixels * pivot * pivot;
        }
    }
    const double count = double(a.pixels) * a.group_channels;
    const double mean = block_reduce_sum(shared_memory<double>(), sum) / count;
    const double variance =
        block_reduce_sum(shared_memory<double>() + THREADS, squares) / count - mean * mean;
    const float factor = variance < INFINITY ? 1 / sqrt(fmax(variance, 0.0) + a.eps) : NAN;
    for (int channel = first + threadIdx.x; channel < first + a.group_channels;
         channel += THREADS) {
        a.moments[channel] = mean;
        a.moments[a.channels + channel] = factor * to_float(a.weight[channel]);
    }
}

KERNEL(group_norm_apply, GroupNormArguments, THREADS) {
    const GridIndex at(a.channels);
    if (at.row >= a.pixels) return;
    Vec8 y = load(a.x[at.row] + at.column, at.count);
    combine(y, load(a.moments + at.column, at.count), [](float x, float mean) { return x - mean; });
    y *= load(a.moments + a.channels + at.column, at.count);
    y += load(a.bias + at.column, at.count);
    activate(y, a.activation);
    store(a.output[at.row] + at.column, at.count, y);
}
