// Weighted sums, rescaled guidance and TeaCache's distance.

#include "values.cuh"

constexpr int MAX_TERMS = 4;

// Terms that are not wanted are null.
struct MixArguments {
    const float* terms[MAX_TERMS];
    float* output;
    i64 count;
    float weights[MAX_TERMS];
};

KERNEL(mix_latents, MixArguments, THREADS) {
    const i64 at = 8 * grid_thread(), count = a.count - at;
    if (count <= 0) return;
    Vec8 sum = {};
    UNROLLED (int term = 0; term < MAX_TERMS; term++) {
        if (a.terms[term]) {
            const Vec8 x = load(a.terms[term] + at, count);
            UNROLLED (int i = 0; i < 8; i++) sum[i] += x[i] * a.weights[term];
        }
    }
    store(a.output + at, count, sum);
}

struct RescaleArguments {
    const float *conditional, *unconditional;
    float* output;
    int channels, height, width, patch;
    float weight;
};

// A thread takes one patch.
KERNEL(rescale_guidance, RescaleArguments, THREADS) {
    const int across = a.width / a.patch, area = a.patch * a.patch;
    const i64 top = grid_thread() / across * a.patch, left = grid_thread() % across * a.patch;
    if (top >= a.height) return;
    const auto place = [&](int at) {
        return (i64(at / area) * a.height + top + at % area / a.patch) * a.width + left +
               at % a.patch;
    };
    const auto guided = [&](i64 at) {
        return a.unconditional[at] + a.weight * (a.conditional[at] - a.unconditional[at]);
    };
    float wanted = 0, found = 0;
    for (int at = 0; at < a.channels * area; at++) {
        const float c = a.conditional[place(at)], v = guided(place(at));
        wanted += c * c;
        found += v * v;
    }
    const float factor = sqrtf(wanted) / sqrtf(found);
    for (int at = 0; at < a.channels * area; at++) a.output[place(at)] = guided(place(at)) * factor;
}

struct ChangeArguments {
    Rows now, before;
    // [rows, 2]: the sums of |now − before| and of |before|.
    float* sums;
    i64 rows;
    int width;
};

// A warp takes one row. Those past the last repeat it, because shuffles need the whole warp.
KERNEL(row_changes, ChangeArguments, THREADS) {
    const i64 index = grid_thread() / 32, row = index < a.rows ? index : a.rows - 1;
    float change = 0, size = 0;
    for (int column = 8 * (threadIdx.x % 32); column < a.width; column += 8 * 32) {
        const Vec8 now = load(a.now[row] + column, a.width - column);
        const Vec8 before = load(a.before[row] + column, a.width - column);
        UNROLLED (int i = 0; i < 8; i++) {
            change += fabsf(now[i] - before[i]);
            size += fabsf(before[i]);
        }
    }
    change = warp_reduce_sum<32>(change);
    size = warp_reduce_sum<32>(size);
    if (index == row && threadIdx.x % 32 == 0) {
        a.sums[2 * row] = change;
        a.sums[2 * row + 1] = size;
    }
}
