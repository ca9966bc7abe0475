// Standard normal noise from ChaCha12, one block of sixteen words for each thread. It follows
// src/cpu/noise.rs operation for operation, so that a seed has the same bits on every device.

#include "values.cuh"

struct NoiseArguments {
    float* output;
    i64 count;
    unsigned long long seed;
};

DEVICE void mix(u32& sum, u32 term, u32& turned, int bits) {
    sum += term;
    turned ^= sum;
    turned = turned << bits | turned >> (32 - bits);
}

DEVICE void quarter_round(u32& a, u32& b, u32& c, u32& d) {
    mix(a, b, d, 16);
    mix(c, d, b, 12);
    mix(a, b, d, 8);
    mix(c, d, b, 7);
}

DEVICE double radius(u32 word) {
    const u32 numerator = (1 << 24) - (word & 0xffffff);
    const int exponent = 31 - __clz(numerator + numerator / 2);
    const double mantissa = double(numerator) / (1 << exponent);
    const double z = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    UNROLLED (int k = 7; k >= 0; k--) series = series * (z * z) + 1.0 / (2 * k + 1);
    return sqrt(2 * ((24 - exponent) * 0.6931471805599453 - 2 * z * series));
}

DEVICE void normal_pair(u32 radial, u32 angular, float& first, float& second) {
    const int turn = angular & 0xffffff, quarters = (turn + (1 << 21)) >> 22;
    const double x = (turn - (quarters << 22)) * (6.283185307179586 / (1 << 24));
    double cosine = 1, sine = 1;
    UNROLLED (int k = 7; k >= 1; k--) {
        cosine = 1 - cosine * (x * x) * (1.0 / (2 * k * (2 * k - 1)));
        sine = 1 - sine * (x * x) * (1.0 / (2 * k * (2 * k + 1)));
    }
    sine *= x;
    const double signed_radius = quarters & 2 ? -radius(radial) : radius(radial);
    first = signed_radius * (quarters & 1 ? -sine : cosine);
    second = signed_radius * (quarters & 1 ? cosine : sine);
}

KERNEL(chacha_noise, NoiseArguments, THREADS) {
    const i64 block = grid_thread();
    if (16 * block >= a.count) return;
    u32 start[16] = {0x61707865, 0x3320646e,  0x79622d32,
                     0x6b206574, u32(a.seed), u32(a.seed >> 32)};
    start[12] = u32(block);
    start[13] = u32(block >> 32);
    u32 x[16];
    UNROLLED (int i = 0; i < 16; i++) x[i] = start[i];
    UNROLLED (int round = 0; round < 12; round++) {
        // Columns, then diagonals.
        const int slope = round % 2;
        UNROLLED (int i = 0; i < 4; i++) {
            quarter_round(x[i], x[4 + (i + slope) % 4], x[8 + (i + 2 * slope) % 4],
                          x[12 + (i + 3 * slope) % 4]);
        }
    }
    UNROLLED (int half = 0; half < 16; half += 8) {
        Vec8 values;
        UNROLLED (int i = half; i < half + 8; i += 2) {
            normal_pair(x[i] + start[i], x[i + 1] + start[i + 1], values[i % 8], values[i % 8 + 1]);
        }
        store(a.output + 16 * block + half, a.count - 16 * block - half, values);
    }
}
