// Sampling without a sort. A block takes one draw, and each thread a run of the vocabulary. The
// filters come to one cut-off, which is found by bisection.

#include "values.cuh"

enum Choice : u32 { GIVEN, LIKELIEST, AT };

struct Draw {
    double share;
    u32 row, token, top_k, top;
    Choice choice;
    // Where its lists start among the words, and their lengths.
    u32 adjustments, adjustment_count, asked, asked_count;
    float temperature, top_p, min_p;
};

struct SamplingArguments {
    const float* logits;
    // The draws, then their lists. An adjustment is a token, a penalty and an offset.
    const u32* words;
    // For each draw, `padded` adjusted logits and as many weights.
    float* scratch;
    // For each draw: its token and that one's log-probability, those of the asked, and the top
    // pairs.
    float* results;
    int vocabulary, result_width;
    // The vocabulary, rounded up to eight for each thread.
    int padded;
};

struct Ranked {
    float logit;
    int token;

    DEVICE bool precedes(const Ranked& other) const {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

// The likeliest token of those that `last` precedes.
DEVICE Ranked next_after(const float* logits, int vocabulary, Ranked last) {
    Ranked *all = shared_memory<Ranked>(), best = {-INFINITY, vocabulary};
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) {
        const Ranked own = {logits[token], token};
        if (last.precedes(own) && own.precedes(best)) best = own;
    }
    __syncthreads();
    all[threadIdx.x] = best;
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half && all[threadIdx.x + half].precedes(all[threadIdx.x]))
            all[threadIdx.x] = all[threadIdx.x + half];
    }
    __syncthreads();
    return all[0];
}

DEVICE double fresh_sum(double value) {
    __syncthreads();  // The last sum has been read.
    return block_sum(shared_memory<double>(), value);
}

// One thread's weights.
struct Run {
    const float* weights;
    int length;

    // The sum and the number of those above `floor`. A NaN is among them.
    DEVICE double above(float floor, int& count) const {
        double total = 0;
#pragma unroll 4
        for (int at = 0; at < length; at += 8) {
            const Eight own = load<true>(weights + at, 8);
            float sum = 0;
            UNROLLED (int i = 0; i < 8; i++) {
                sum += own[i] <= floor ? 0 : own[i];
                count += !(own[i] <= floor);
            }
            total += sum;
        }
        return total;
    }
};

// The tokens that the filters keep are those whose weights are above this. The likeliest's is 1.
DEVICE float find_floor(const Draw& draw, const Run& run, double total, u32 vocabulary) {
    // Positive floats are in the order of their bits.
    u32 dropped = draw.min_p > 0 ? __float_as_uint(draw.min_p) - 1 : 0, kept = __float_as_uint(1);
    while ((draw.top_k < vocabulary || draw.top_p < 1) && dropped + 1 < kept) {
        const u32 middle = (dropped + kept) / 2;
        int count = 0;
        const double mass = fresh_sum(run.above(__uint_as_float(middle), count));
        const bool is_kept = (fresh_sum(count) < draw.top_k) & (mass <= draw.top_p * total);
        kept = is_kept ? middle : kept;
        dropped = is_kept ? dropped : middle;
    }
    return __uint_as_float(dropped);
}

// Negative if there is none.
DEVICE int pick(const Run& run, float floor, double share) {
    int count = 0, token = -1;
    const double own = run.above(floor, count);
    double *masses = shared_memory<double>(), before = 0, total = 0;
    __syncthreads();
    masses[threadIdx.x] = own;
    __syncthreads();
    for (u32 thread = 0; thread < THREADS; thread++) {
        if (thread == threadIdx.x) before = total;
        total += masses[thread];
    }
    if (before <= share * total && share * total < before + own) {
        // Summed one by one, the run may fall a rounding short. Its last token then stands.
        for (int at = 0; at < run.length && before <= share * total; at++) {
            if (run.weights[at] > floor)
                before += run.weights[at], token = threadIdx.x * run.length + at;
        }
    }
    return int(fresh_sum(token + 1)) - 1;
}

KERNEL(sample_tokens, SamplingArguments, THREADS) {
    const Draw& draw = reinterpret_cast<const Draw*>(a.words)[blockIdx.x];
    float *logits = a.scratch + 2 * i64(blockIdx.x) * a.padded, *weights = logits + a.padded;
    for (int token = threadIdx.x; token < a.vocabulary; token += THREADS) {
        logits[token] = a.logits[i64(draw.row) * a.vocabulary + token];
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < draw.adjustment_count; at += THREADS) {
        const u32* own = a.words + draw.adjustments + 3 * at;
        const float logit = logits[own[0]], penalty = __uint_as_float(own[1]);
        logits[own[0]] = __uint_as_float(own[2]) + (logit > 0 ? logit / penalty : logit * penalty);
    }
    __syncthreads();
    Ranked best = next_after(logits, a.vocabulary, {INFINITY, -1});
    const float peak = best.logit;
    for (int token = threadIdx.x; token < a.padded; token += THREADS) {
        weights[token] = token < a.vocabulary ? expf((logits[token] - peak) / draw.temperature) : 0;
    }
    __syncthreads();

    const Run run = {weights + threadIdx.x * (a.padded / THREADS), a.padded / THREADS};
    int count = 0, token = draw.choice == GIVEN ? int(draw.token) : -1;
    const double total = fresh_sum(run.above(0, count));
    if (draw.choice == AT)
        token = pick(run, find_floor(draw, run, total, a.vocabulary), draw.share);
    if (token < 0) token = best.token % a.vocabulary;

    const float log_total = log(total);
    const auto log_prob = [&](float logit) {
        return (logit - peak) / draw.temperature - log_total;
    };
    float* results = a.results + i64(blockIdx.x) * a.result_width;
    if (threadIdx.x == 0) results[0] = token, results[1] = log_prob(logits[token]);
    for (u32 at = threadIdx.x; at < draw.asked_count; at += THREADS) {
        results[2 + at] = log_prob(logits[a.words[draw.asked + at]]);
    }
    for (u32 rank = 0; rank < draw.top; rank++) {
        if (rank > 0) best = next_after(logits, a.vocabulary, best);
        float* pair = results + 2 + draw.asked_count + 2 * rank;
        if (threadIdx.x == 0) pair[0] = best.token, pair[1] = log_prob(best.logit);
    }
}
