// Element-wise non-linearities.
#pragma once

#include "values.cuh"

enum Activation : int { IDENTITY, RELU, SILU, GELU, GELU_TANH, QUICK_GELU, TANH };

// x · sigmoid(gate).
DEVICE float gated(float x, float gate) { return __fdividef(x, 1 + fast_exp2(-LOG2_E * gate)); }

DEVICE void activate(Vec8& values, Activation activation) {
    const auto apply = [&](auto function) {
        UNROLLED (int i = 0; i < 8; i++) values[i] = function(values[i]);
    };
    switch (activation) {
        case IDENTITY: return;
        case RELU: return apply([](float x) { return x < 0 ? 0 : x; });
        case SILU: return apply([](float x) { return gated(x, x); });
        case GELU: return apply([](float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); });
        // (1 + tanh u)/2 is sigmoid(2u), and u = √(2/π)·(x + 0.044715x³).
        case GELU_TANH:
            return apply(
                [](float x) { return gated(x, x * fmaf(x * x, 0.07135482f, 1.5957691f)); });
        case QUICK_GELU: return apply([](float x) { return gated(x, 1.702f * x); });
        case TANH: return apply([](float x) { return gated(2, 2 * x) - 1; });
    }
}
