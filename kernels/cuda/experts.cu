// Routing rows to experts, and adding up what those return. `product.cu` runs the experts
// themselves. A row's choices are numbered row · chosen and on, in the order of their experts'
// numbers.

#include "values.cuh"

struct ExpertArguments {
    // [rows, experts].
    const float* scores;
    // [rows, experts]: the number of that choice, or NOT_CHOSEN.
    u32* choices;
    // By choice.
    float* weights;
    // Each expert's number of choices, and its list of them, which has room for `rows`.
    u32 *counts, *lists;
    // `results` has a row for each choice.
    Rows results, residual, output;
    int rows, experts, chosen, width;
    int renormalises;
};

constexpr u32 NOT_CHOSEN = ~0u;

// A block takes a row. NaN ranks highest, so that a row always has its choices and shows its fault.
KERNEL(route_rows, ExpertArguments, THREADS) {
    const i64 row = blockIdx.x;
    const float* scores = a.scores + row * a.experts;
    const auto ranked = [&](int at) { return scores[at] == scores[at] ? scores[at] : INFINITY; };
    float* shares = shared_memory<float>();
    u32* is_chosen = shared_memory<u32>() + a.experts;
    for (int own = threadIdx.x; own < a.experts; own += THREADS) {
        int better = 0;
        float peak = -INFINITY;
        for (int other = 0; other < a.experts; other++) {
            better += ranked(other) > ranked(own) || (ranked(other) == ranked(own) && other < own);
            peak = fmaxf(peak, scores[other]);
        }
        is_chosen[own] = better < a.chosen;
        shares[own] = expf(scores[own] - peak);
    }
    __syncthreads();
    for (int own = threadIdx.x; own < a.experts; own += THREADS) {
        u32 choice = row * a.chosen;
        float total = 0;
        for (int other = 0; is_chosen[own] && other < a.experts; other++) {
            choice += other < own && is_chosen[other];
            if (is_chosen[other] || !a.renormalises) total += shares[other];
        }
        a.choices[row * a.experts + own] = is_chosen[own] ? choice : NOT_CHOSEN;
        if (is_chosen[own]) a.weights[choice] = __fdividef(shares[own], total);
    }
}

// A block takes an expert, and each thread a run of the rows.
KERNEL(list_choices, ExpertArguments, THREADS) {
    const int run = (a.rows + THREADS - 1) / THREADS, first = threadIdx.x * run;
    const int end = first + run < a.rows ? first + run : a.rows;
    const auto choice = [&](i64 row) { return a.choices[row * a.experts + blockIdx.x]; };
    u32 *found = shared_memory<u32>(), count = 0, at = 0;
    for (int row = first; row < end; row++) count += choice(row) != NOT_CHOSEN;
    found[threadIdx.x] = count;
    __syncthreads();
    for (u32 thread = 0; thread < threadIdx.x; thread++) at += found[thread];
    for (int row = first; row < end; row++) {
        if (choice(row) != NOT_CHOSEN) a.lists[i64(blockIdx.x) * a.rows + at++] = choice(row);
    }
    if (threadIdx.x == THREADS - 1) a.counts[blockIdx.x] = at;
}

KERNEL(add_experts, ExpertArguments, THREADS) {
    const Place at(a.width);
    if (at.row >= a.rows) return;
    Eight y = {};
    for (i64 choice = at.row * a.chosen; choice < (at.row + 1) * a.chosen; choice++) {
        const float weight = a.weights[choice];
        combine(y, load(a.results[choice] + at.column, at.count),
                [&](float sum, float result) { return fmaf(weight, result, sum); });
    }
    y += load(a.residual[at.row] + at.column, at.count);
    store(a.output[at.row] + at.column, at.count, y);
}
