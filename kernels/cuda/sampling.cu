// Sampling without a sort. A block takes one request, and each thread a run of the vocabulary. The
// filters come to one cut-off, which is found by bisection.

#include "values.cuh"

enum Choice : u32 { GIVEN, GREEDY, RANDOM };

struct SampleRequest {
    double uniform;
    u32 row, token, top_k, top;
    Choice choice;
    // Where its lists start among the words, and their lengths.
    u32 adjustments, adjustment_count, asked, asked_count;
    float temperature, top_p, min_p;
};

struct SamplingArguments {
    const float* logits;
    // The requests, then their lists. An adjustment is a token, a penalty and an offset.
    const u32* words;
    // For each request, `padded` adjusted logits and as many weights.
    float* scratch;
    // For each request: its token and that one's log-probability, those of the asked, and the top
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
    Ranked *ranked = shared_memory<Ranked>(), best = {-INFINITY, vocabulary};
    for (int token = threadIdx.x; token < vocabulary; token += THREADS) {
        const Ranked candidate = {logits[token], token};
        if (last.precedes(candidate) && candidate.precedes(best)) best = candidate;
    }
    __syncthreads();
    ranked[threadIdx.x] = best;
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half && ranked[threadIdx.x + half].precedes(ranked[threadIdx.x]))
            ranked[threadIdx.x] = ranked[threadIdx.x + half];
    }
    __syncthreads();
    return ranked[0];
}

DEVICE double fresh_sum(double value) {
    __syncthreads();  // The last sum has been read.
    return block_reduce_sum(shared_memory<double>(), value);
}

// One thread's weights.
struct Run {
    const float* weights;
    int length;

    // The sum and the number of those above `threshold`. A NaN is among them.
    DEVICE double above(float threshold, int& count) const {
        double total = 0;
#pragma unroll 4
        for (int at = 0; at < length; at += 8) {
            const Vec8 chunk = load<true>(weights + at, 8);
            float sum = 0;
            UNROLLED (int i = 0; i < 8; i++) {
                sum += chunk[i] <= threshold ? 0 : chunk[i];
                count += !(chunk[i] <= threshold);
            }
            total += sum;
        }
        return total;
    }
};

// The tokens that the filters keep are those whose weights are above this. The likeliest's is 1.
DEVICE float find_threshold(const SampleRequest& request, const Run& run, double total,
                            u32 vocabulary) {
    // Positive floats are in the order of their bits.
    u32 dropped = request.min_p > 0 ? __float_as_uint(request.min_p) - 1 : 0;
    u32 kept = __float_as_uint(1);
    while ((request.top_k < vocabulary || request.top_p < 1) && dropped + 1 < kept) {
        const u32 middle = (dropped + kept) / 2;
        int count = 0;
        const double mass = fresh_sum(run.above(__uint_as_float(middle), count));
        const bool is_kept = (fresh_sum(count) < request.top_k) & (mass <= request.top_p * total);
        kept = is_kept ? middle : kept;
        dropped = is_kept ? dropped : middle;
    }
    return __uint_as_float(dropped);
}

// Inverts the CDF of the kept tokens. The result is negative if there is none.
DEVICE int pick(const Run& run, float threshold, double uniform) {
    int count = 0, token = -1;
    const double mass = run.above(threshold, count);
    double *masses = shared_memory<double>(), before = 0, total = 0;
    __syncthreads();
    masses[threadIdx.x] = mass;
    __syncthreads();
    for (u32 thread = 0; thread < THREADS; thread++) {
        if (thread == threadIdx.x) before = total;
        total += masses[thread];
    }
    if (before <= uniform * total && uniform * total < before + mass) {
        // Summed one by one, the run may fall a rounding short. Its last token is then taken.
        for (int at = 0; at < run.length && before <= uniform * total; at++) {
            if (run.weights[at] > threshold)
                before += run.weights[at], token = threadIdx.x * run.length + at;
        }
    }
    return int(fresh_sum(token + 1)) - 1;
}

KERNEL(sample_tokens, SamplingArguments, THREADS) {
    const SampleRequest& request = reinterpret_cast<const SampleRequest*>(a.words)[blockIdx.x];
    float *logits = a.scratch + 2 * i64(blockIdx.x) * a.padded, *weights = logits + a.padded;
    for (int token = threadIdx.x; token < a.vocabulary; token += THREADS) {
        logits[token] = a.logits[i64(request.row) * a.vocabulary + token];
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < request.adjustment_count; at += THREADS) {
        const u32* entry = a.words + request.adjustments + 3 * at;
        const float logit = logits[entry[0]], penalty = __uint_as_float(entry[1]);
        logits[entry[0]] =
            __uint_as_float(entry[2]) + (logit > 0 ? logit / penalty : logit * penalty);
    }
    __syncthreads();
    Ranked best = next_after(logits, a.vocabulary, {INFINITY, -1});
    const float max_logit = best.logit;
    for (int token = threadIdx.x; token < a.padded; token += THREADS) {
        weights[token] =
            token < a.vocabulary ? expf((logits[token] - max_logit) / request.temperature) : 0;
    }
    __syncthreads();

    const Run run = {weights + threadIdx.x * (a.padded / THREADS), a.padded / THREADS};
    int count = 0, token = request.choice == GIVEN ? int(request.token) : -1;
    const double total = fresh_sum(run.above(0, count));
    if (request.choice == RANDOM)
        token = pick(run, find_threshold(request, run, total, a.vocabulary), request.uniform);
    if (token < 0) token = best.token % a.vocabulary;

    const float log_total = log(total);
    const auto log_prob = [&](float logit) {
        return (logit - max_logit) / request.temperature - log_total;
    };
    float* results = a.results + i64(blockIdx.x) * a.result_width;
    if (threadIdx.x == 0) results[0] = token, results[1] = log_prob(logits[token]);
    for (u32 at = threadIdx.x; at < request.asked_count; at += THREADS) {
        results[2 + at] = log_prob(logits[a.words[request.asked + at]]);
    }
    for (u32 rank = 0; rank < request.top; rank++) {
        if (rank > 0) best = next_after(logits, a.vocabulary, best);
        float* pair = results + 2 + request.asked_count + 2 * rank;
        if (threadIdx.x == 0) pair[0] = best.token, pair[1] = log_prob(best.logit);
    }
}
