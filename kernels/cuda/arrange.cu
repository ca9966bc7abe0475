// Copies between views, and lookups in tables.

#include "values.cuh"

constexpr int MOST_AXES = 6;

struct View {
    char* start;
    i64 strides[MOST_AXES];
    i64 element_bytes;
};

struct CopyArguments {
    View from, to;
    // The outer axes, fastest first. Beneath them lies a run that is contiguous in both views.
    i64 sizes[MOST_AXES];
    i64 run;
    int axes;
    Precision rounding;
    float scale, shift;
};

KERNEL(copy_view, CopyArguments, THREADS) {
    const i64 per_run = (a.run + 7) / 8;
    const i64 first = grid_thread() % per_run * 8, count = a.run - first;
    i64 rest = grid_thread() / per_run, from = first, to = first;
    UNROLLED (int axis = 0; axis < MOST_AXES; axis++) {
        if (axis < a.axes) {
            from += rest % a.sizes[axis] * a.from.strides[axis];
            to += rest % a.sizes[axis] * a.to.strides[axis];
            rest /= a.sizes[axis];
        }
    }
    if (rest > 0) return;

    Eight x = a.from.element_bytes == 4 ? load(reinterpret_cast<float*>(a.from.start) + from, count)
                                        : load(reinterpret_cast<bf16*>(a.from.start) + from, count);
    UNROLLED (int i = 0; i < 8; i++) x[i] = round_to(a.rounding, x[i] * a.scale + a.shift);
    if (a.to.element_bytes == 4) {
        store(reinterpret_cast<float*>(a.to.start) + to, count, x);
    } else {
        store(reinterpret_cast<bf16*>(a.to.start) + to, count, x);
    }
}

struct GatherArguments {
    Rows table, output;
    const u32* index;
    int rows, width;
};

KERNEL(gather_rows, GatherArguments, THREADS) {
    const Place at(a.width);
    if (at.row >= a.rows) return;
    const Eight x = load(a.table[a.index[at.row]] + at.column, at.count);
    store(a.output[at.row] + at.column, at.count, x);
}
