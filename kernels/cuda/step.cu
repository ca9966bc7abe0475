// The sampler step. Nothing is contracted into a multiply-add, so latents get the CPU's bits.

#include "values.cuh"

// A null pointer is a term, or a result, that is not wanted.
struct StepArguments {
    const float *latent, *conditional, *unconditional, *skipped, *history, *noise, *given;
    // Where `mask` is 0, the next latent and its mean are `kept`.
    const float *mask, *kept;
    float *next, *mean, *denoised;
    // Each block's share of the mean of (next − mean)².
    double* squared_error;
    i64 count;
    float guidance, skip_guidance, latent_weight, velocity_weight, history_weight, deviation, sigma;
    Precision rounding;
};

KERNEL(sampler_step, StepArguments, THREADS) {
    double squares = 0;
    for (i64 at = 8 * grid_thread(); at < a.count; at += 8ll * THREADS * gridDim.x) {
        const i64 count = a.count - at;
        const auto read = [&](const float* values) { return load(values + at, count); };
        const auto add = [&](Vec8& sum, const Vec8& term, float weight) {
            combine(sum, term, [=](float x, float y) { return x + y * weight; });
        };
        const Vec8 latent = read(a.latent), conditional = read(a.conditional);
        Vec8 velocity = conditional;
        if (a.unconditional) {
            const auto guide = [&](float c, float u) { return u + a.guidance * (c - u); };
            combine(velocity, read(a.unconditional), guide);
        }
        if (a.skipped) {
            Vec8 lift = conditional;
            add(lift, read(a.skipped), -1);
            add(velocity, lift, a.skip_guidance);
        }
        if (a.denoised) {
            Vec8 denoised = latent;
            add(denoised, velocity, -a.sigma);
            store(a.denoised + at, count, denoised);
        }

        Vec8 mean = latent;
        UNROLLED (int i = 0; i < 8; i++) mean[i] *= a.latent_weight;
        add(mean, velocity, a.velocity_weight);
        if (a.history) add(mean, read(a.history), a.history_weight);
        Vec8 next = a.given ? read(a.given) : mean;
        if (a.noise) add(next, read(a.noise), a.deviation);
        if (a.mask) {
            const Vec8 mask = read(a.mask), kept = read(a.kept);
            UNROLLED (int i = 0; i < 8; i++) {
                if (mask[i] == 0) next[i] = mean[i] = round_to(a.rounding, kept[i]);
            }
        }
        UNROLLED (int i = 0; i < 8; i++) {
            next[i] = round_to(a.rounding, next[i]);
            const double error = next[i] - mean[i];
            squares += error * error;
        }
        store(a.mean + at, count, mean);
        store(a.next + at, count, next);
    }
    squares = block_reduce_sum(shared_memory<double>(), squares);
    if (threadIdx.x == 0) a.squared_error[blockIdx.x] = squares / a.count;
}
