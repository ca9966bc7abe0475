// Sampling without a sort. The grid's x is the request, and its y a slice of the vocabulary.
//
// A token's weight is its probability over the likeliest's. Positive floats are in the order of
// their bits, so top-k and top-p come to one cut-off, which is found ten bits at a time from
// histograms of the weights. Those hold integers, so the order of their atomics changes nothing.

#include "values.cuh"

constexpr int SLICE_TOKENS = 4096, THREAD_TOKENS = SLICE_TOKENS / THREADS;
// A weight is at most 1, so it has 30 bits.
constexpr int LEVELS = 3, BIN_BITS = 10, BINS = 1 << BIN_BITS;

enum Choice : u32 { GIVEN, GREEDY, RANDOM };

struct SampleRequest {
    double uniform;
    u32 row, token, top_k, top;
    Choice choice;
    // Where its lists start among the words, and their lengths.
    u32 adjustments, adjustment_count, asked, asked_count, mask, mask_words;
    float temperature, top_p, min_p;

    DEVICE bool changes_logits() const { return adjustment_count || mask_words; }
};

struct Ranked {
    float logit;
    int token;

    DEVICE bool precedes(const Ranked& other) const {
        return logit > other.logit || (logit == other.logit && token < other.token);
    }
};

struct Slice {
    Ranked best;
    // The sum of its weights, and of those that the filters keep.
    double total, kept;
};

// The weights in a bin share their exponent, so their number and the sum of their remaining bits
// give their sum exactly.
struct Bin {
    unsigned long long count, low_bits;
};

// The leading bits of the cut-off, with the number and the sum of the weights above all such bits.
struct Cutoff {
    double count, mass;
    u32 bits;

    DEVICE bool precedes(const Cutoff& other) const { return bits < other.bits; }
};

struct SamplingArguments {
    const float* logits;
    // The requests, then their lists. An adjustment is a token, a penalty and an offset.
    // A mask has a bit for each token, which is set if the token is allowed.
    const u32* words;
    // [request, token], for the requests that have adjustments or a mask.
    float* adjusted;
    // [request, slice].
    Slice* slices;
    // [request, level, bin], zero at first, and [request, level].
    Bin* bins;
    Cutoff* cutoffs;
    // For each request: its token and that one's log-probability, those of the asked, and the top
    // pairs.
    float* results;
    int vocabulary, slice_count, result_width;
    // How many levels of histograms are complete.
    int level;
};

// The block's value that precedes all others.
template <class T>
DEVICE T block_first(T value) {
    T* values = shared_memory<T>();
    __syncthreads();  // The last result has been read.
    values[threadIdx.x] = value;
#pragma unroll 1
    for (u32 half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half && values[threadIdx.x + half].precedes(values[threadIdx.x]))
            values[threadIdx.x] = values[threadIdx.x + half];
    }
    __syncthreads();
    return values[0];
}

struct PrefixSum {
    double before, total;
};

// The sum over the threads before this one, and over all, in a fixed order.
DEVICE PrefixSum block_scan(double value) {
    constexpr u32 GROUP = 16;
    double *values = shared_memory<double>(), *groups = values + THREADS, in_group = 0;
    __syncthreads();  // The last result has been read.
    values[threadIdx.x] = value;
    __syncthreads();
    for (u32 at = threadIdx.x / GROUP * GROUP; at < threadIdx.x; at++) in_group += values[at];
    if (threadIdx.x % GROUP == GROUP - 1) groups[threadIdx.x / GROUP] = in_group + value;
    __syncthreads();
    PrefixSum sum = {};
    for (u32 group = 0; group < THREADS / GROUP; group++) {
        if (group == threadIdx.x / GROUP) sum.before = sum.total + in_group;
        sum.total += groups[group];
    }
    return sum;
}

// This block's request.
struct Draw {
    const SamplingArguments& a;
    const SampleRequest& request;
    Slice* slices;
    const float* logits;

    DEVICE explicit Draw(const SamplingArguments& a)
        : a(a),
          request(reinterpret_cast<const SampleRequest*>(a.words)[blockIdx.x]),
          slices(a.slices + i64(blockIdx.x) * a.slice_count),
          logits(request.changes_logits() ? adjusted() : given()) {}

    DEVICE const float* given() const { return a.logits + i64(request.row) * a.vocabulary; }
    DEVICE float* adjusted() const { return a.adjusted + i64(blockIdx.x) * a.vocabulary; }
    DEVICE Bin* bins(int level) const { return a.bins + (i64(blockIdx.x) * LEVELS + level) * BINS; }
    DEVICE Cutoff& cutoff(int level) const { return a.cutoffs[blockIdx.x * LEVELS + level]; }
    DEVICE bool has_cutoff() const { return request.top_k < u32(a.vocabulary) || request.top_p < 1; }

    // Past the vocabulary's end it is −∞.
    DEVICE float logit(int token) const { return token < a.vocabulary ? logits[token] : -INFINITY; }
    DEVICE float weight(float logit, float max_logit) const {
        return expf((logit - max_logit) / request.temperature);
    }

    // The likeliest token in a slice, of those that `last` precedes.
    DEVICE Ranked next_in_slice(int slice, Ranked last) const {
        Ranked best = {-INFINITY, a.vocabulary};
        UNROLLED (int i = 0; i < THREAD_TOKENS; i++) {
            const int token = slice * SLICE_TOKENS + i * THREADS + threadIdx.x;
            const Ranked candidate = {logit(token), token};
            if (last.precedes(candidate) && candidate.precedes(best)) best = candidate;
        }
        return block_first(best);
    }

    DEVICE Ranked best_of_slices() const {
        Ranked best = {-INFINITY, a.vocabulary};
        for (int slice = threadIdx.x; slice < a.slice_count; slice += THREADS) {
            if (slices[slice].best.precedes(best)) best = slices[slice].best;
        }
        return block_first(best);
    }

    DEVICE double total() const {
        double sum = 0;
        for (int at = threadIdx.x; at < a.slice_count; at += THREADS) sum += slices[at].total;
        return block_scan(sum).total;
    }
};

// Applies a slice's mask and adjustments, and finds its likeliest token.
KERNEL(sample_max, SamplingArguments, THREADS) {
    const Draw draw(a);
    if (draw.request.changes_logits()) {
        float* logits = draw.adjusted();
        const int first = blockIdx.y * SLICE_TOKENS;
        const int end = first + SLICE_TOKENS < a.vocabulary ? first + SLICE_TOKENS : a.vocabulary;
        const u32* mask = a.words + draw.request.mask;
        for (int token = first + threadIdx.x; token < end; token += THREADS) {
            const bool is_allowed = !draw.request.mask_words || (mask[token / 32] >> token % 32 & 1);
            logits[token] = is_allowed ? draw.given()[token] : -INFINITY;
        }
        __syncthreads();
        for (u32 at = threadIdx.x; at < draw.request.adjustment_count; at += THREADS) {
            const u32* entry = a.words + draw.request.adjustments + 3 * at;
            if (entry[0] / SLICE_TOKENS != blockIdx.y) continue;
            const float logit = logits[entry[0]], penalty = __uint_as_float(entry[1]);
            logits[entry[0]] =
                __uint_as_float(entry[2]) + (logit > 0 ? logit / penalty : logit * penalty);
        }
        __syncthreads();
    }
    const Ranked best = draw.next_in_slice(blockIdx.y, {INFINITY, -1});
    if (threadIdx.x == 0) draw.slices[blockIdx.y].best = best;
}

// The bits below a level's bins.
DEVICE int bin_shift(int level) { return (LEVELS - 1 - level) * BIN_BITS; }

// Extends the cut-off by the lowest of a level's bins whose highest weight the filters would keep.
DEVICE Cutoff narrow_cutoff(const Draw& draw, int level) {
    constexpr int THREAD_BINS = BINS / THREADS;
    const Cutoff coarse = level > 0 ? draw.cutoff(level - 1) : Cutoff{};
    const double max_mass = draw.request.top_p < 1 ? draw.request.top_p * draw.total() : INFINITY;
    const int first_bin = BINS - 1 - THREAD_BINS * threadIdx.x;
    const auto bits_of = [&](int bin) { return coarse.bits | u32(bin) << bin_shift(level); };
    double counts[THREAD_BINS], masses[THREAD_BINS], count = 0, mass = 0;
    UNROLLED (int i = 0; i < THREAD_BINS; i++) {
        const Bin bin = draw.bins(level)[first_bin - i];
        const double lowest = __uint_as_float(bits_of(first_bin - i));
        const double spacing = __uint_as_float(bits_of(first_bin - i) + 1) - lowest;
        counts[i] = bin.count, masses[i] = bin.count * lowest + bin.low_bits * spacing;
        count += counts[i], mass += masses[i];
    }
    count = coarse.count + block_scan(count).before;
    mass = coarse.mass + block_scan(mass).before;
    Cutoff lowest = {coarse.count, coarse.mass, bits_of(BINS - 1)};
    UNROLLED (int i = 0; i < THREAD_BINS; i++) {
        if (count < draw.request.top_k && mass <= max_mass)
            lowest = {count, mass, bits_of(first_bin - i)};
        count += counts[i], mass += masses[i];
    }
    return block_first(lowest);
}

// Adds to a level's bins the weights that start with the cut-off's bits so far.
DEVICE void count_weights(const Draw& draw, int level, u32 leading,
                          const float (&weights)[THREAD_TOKENS]) {
    // A slice's low bits come to less than 2³².
    u32 *counts = shared_memory<u32>(), *low_bits = counts + BINS;
    const int shift = bin_shift(level);
    __syncthreads();  // The last result has been read.
    for (int at = threadIdx.x; at < 2 * BINS; at += THREADS) counts[at] = 0;
    __syncthreads();
    UNROLLED (int i = 0; i < THREAD_TOKENS; i++) {
        const u32 bits = __float_as_uint(weights[i]), bin = (bits ^ leading) >> shift;
        if (bits == 0 || bin >= BINS) continue;
        atomicAdd(counts + bin, 1u);
        atomicAdd(low_bits + bin, bits & ((1u << shift) - 1));
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
        const Bin found = {counts[bin], low_bits[bin]};
        if (found.count == 0) continue;
        atomicAdd(&draw.bins(level)[bin].count, found.count);
        atomicAdd(&draw.bins(level)[bin].low_bits, found.low_bits);
    }
}

// One pass over a slice's weights. The first sums them. Each either counts them for the next level
// of the cut-off, or, if that is known, sums those that are kept.
KERNEL(sample_weigh, SamplingArguments, THREADS) {
    const Draw draw(a);
    if (a.level > 0 && !draw.has_cutoff()) return;
    float weights[THREAD_TOKENS];
    UNROLLED (int i = 0; i < THREAD_TOKENS; i++) {
        weights[i] = draw.logit(blockIdx.y * SLICE_TOKENS + i * THREADS + threadIdx.x);
    }
    const float max_logit = draw.best_of_slices().logit;
    UNROLLED (int i = 0; i < THREAD_TOKENS; i++) weights[i] = draw.weight(weights[i], max_logit);
    // A NaN is part of the sum, which is how it shows.
    const auto sum_from = [&](float threshold) {
        float sum = 0;
        UNROLLED (int i = 0; i < THREAD_TOKENS; i++) sum += weights[i] < threshold ? 0 : weights[i];
        return block_scan(sum).total;
    };

    Slice& slice = draw.slices[blockIdx.y];
    Cutoff cutoff = {};
    if (a.level == 0) {
        const double total = sum_from(0);
        if (threadIdx.x == 0) slice.total = total;
    } else {
        cutoff = narrow_cutoff(draw, a.level - 1);
        if (blockIdx.y == 0 && threadIdx.x == 0) draw.cutoff(a.level - 1) = cutoff;
    }
    if (draw.has_cutoff() && a.level < LEVELS) {
        count_weights(draw, a.level, cutoff.bits, weights);
    } else if (draw.request.choice == RANDOM) {
        const double kept = sum_from(fmaxf(__uint_as_float(cutoff.bits), draw.request.min_p));
        if (threadIdx.x == 0) slice.kept = kept;
    }
}

// An item, and how far into its mass a share of the whole lies. The index is −1 if there is none.
struct Quantile {
    double share;
    int index;

    DEVICE bool precedes(const Quantile& other) const { return index > other.index; }
};

// Inverts a CDF: the last item that has mass, and at most `share` of all mass before it.
template <class Mass>
DEVICE Quantile invert_cdf(int count, double share, Mass mass_of) {
    const int run = (count + THREADS - 1) / THREADS, first = threadIdx.x * run;
    const int end = first + run < count ? first + run : count;
    double mass = 0;
    for (int at = first; at < end; at++) mass += mass_of(at);
    const PrefixSum sum = block_scan(mass);
    Quantile found = {0, -1};
    double left = share * sum.total - sum.before;
    for (int at = first; at < end && left >= 0; at++, left -= mass) {
        mass = mass_of(at);
        if (mass > 0) found = {left / mass, at};
    }
    return block_first(found);
}

// The kept token at the request's uniform number. It is negative if there is none.
DEVICE int pick(const Draw& draw, float max_logit) {
    const Quantile slice = invert_cdf(draw.a.slice_count, draw.request.uniform,
                                      [&](int at) { return draw.slices[at].kept; });
    if (slice.index < 0) return -1;
    const u32 cutoff = draw.has_cutoff() ? draw.cutoff(LEVELS - 1).bits : 0;
    const float threshold = fmaxf(__uint_as_float(cutoff), draw.request.min_p);
    const int first = slice.index * SLICE_TOKENS, left = draw.a.vocabulary - first;
    const auto kept = [&](int at) {
        const float weight = draw.weight(draw.logits[first + at], max_logit);
        return weight < threshold ? 0 : weight;
    };
    const int at = invert_cdf(left < SLICE_TOKENS ? left : SLICE_TOKENS, slice.share, kept).index;
    return at < 0 ? -1 : first + at;
}

// A block takes a request, and reads no more of its logits than a slice for each token it returns.
KERNEL(sample_tokens, SamplingArguments, THREADS) {
    const Draw draw(a);
    const SampleRequest& request = draw.request;
    Ranked best = draw.best_of_slices();
    const float max_logit = best.logit, log_total = log(draw.total());
    int token = request.choice == GIVEN ? int(request.token) : -1;
    if (request.choice == RANDOM) token = pick(draw, max_logit);
    if (token < 0) token = best.token % a.vocabulary;

    const auto log_prob = [&](float logit) {
        return (logit - max_logit) / request.temperature - log_total;
    };
    float* results = a.results + i64(blockIdx.x) * a.result_width;
    if (threadIdx.x == 0) results[0] = token, results[1] = log_prob(draw.logits[token]);
    for (u32 at = threadIdx.x; at < request.asked_count; at += THREADS) {
        results[2 + at] = log_prob(draw.logits[a.words[request.asked + at]]);
    }
    for (u32 rank = 0; rank < request.top; rank++) {
        // Only NaNs can leave no token for a rank.
        if (rank > 0 && best.token < a.vocabulary) {
            const int slice = best.token / SLICE_TOKENS;
            const Ranked next = draw.next_in_slice(slice, best);
            if (threadIdx.x == 0) draw.slices[slice].best = next;
            __syncthreads();
            best = draw.best_of_slices();
        }
        float* pair = results + 2 + request.asked_count + 2 * rank;
        if (threadIdx.x == 0) pair[0] = best.token, pair[1] = log_prob(best.logit);
    }
}
