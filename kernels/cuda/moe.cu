// Mixture of experts: routing rows, and combining the experts' outputs. `gemm.cu` runs the experts.
// A row's choices are numbered from row · top_k, in order of expert.

#include "values.cuh"

struct MoeArguments {
    // [rows, experts].
    const float* router_logits;
    // [rows, experts]: the number of that choice, or NOT_CHOSEN.
    u32* choices;
    // By choice.
    float* weights;
    // Each expert's number of choices, and its list of them, which has room for `rows`.
    u32 *counts, *lists;
    // `results` has a row for each choice.
    Rows results, residual, output;
    int rows, experts, top_k, width;
    int renormalize;
};

constexpr u32 NOT_CHOSEN = ~0u;

// A block takes a row. NaN ranks highest, so that a row always has its choices and shows its fault.
KERNEL(moe_route, MoeArguments, THREADS) {
    const i64 row = blockIdx.x;
    const float* logits = a.router_logits + row * a.experts;
    const auto ranked = [&](int at) { return logits[at] == logits[at] ? logits[at] : INFINITY; };
    float* probs = shared_memory<float>();
    u32* is_chosen = shared_memory<u32>() + a.experts;
    for (int expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        int better = 0;
        float max_logit = -INFINITY;
        for (int other = 0; other < a.experts; other++) {
            better +=
                ranked(other) > ranked(expert) || (ranked(other) == ranked(expert) && other < expert);
            max_logit = fmaxf(max_logit, logits[other]);
        }
        is_chosen[expert] = better < a.top_k;
        probs[expert] = expf(logits[expert] - max_logit);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < a.experts; expert += THREADS) {
        u32 choice = row * a.top_k;
        float total = 0;
        for (int other = 0; is_chosen[expert] && other < a.experts; other++) {
            choice += other < expert && is_chosen[other];
            if (is_chosen[other] || !a.renormalize) total += probs[other];
        }
        a.choices[row * a.experts + expert] = is_chosen[expert] ? choice : NOT_CHOSEN;
        if (is_chosen[expert]) a.weights[choice] = __fdividef(probs[expert], total);
    }
}

// A block takes an expert, and each thread a run of the rows.
KERNEL(moe_group, MoeArguments, THREADS) {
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

KERNEL(moe_combine, MoeArguments, THREADS) {
    const GridIndex at(a.width);
    if (at.row >= a.rows) return;
    Vec8 y = {};
    for (i64 choice = at.row * a.top_k; choice < (at.row + 1) * a.top_k; choice++) {
        const float weight = a.weights[choice];
        combine(y, load(a.results[choice] + at.column, at.count),
                [&](float sum, float result) { return fmaf(weight, result, sum); });
    }
    y += load(a.residual[at.row] + at.column, at.count);
    store(a.output[at.row] + at.column, at.count, y);
}
