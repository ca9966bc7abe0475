// The running softmax of a warp, which meets its keys a tile at a time.
#pragma once

#include "tiles.cuh"

// The state of a lane's 2·M queries. Four lanes share each, and keep a part of its total.
template <int DEPTH, int M>
struct Softmax {
    float mixed[M][DEPTH / 8][4] = {};
    float peaks[2 * M], totals[2 * M] = {};

    // Finite, so that a query that has seen no key yet gives no NaN.
    DEVICE Softmax() {
        UNROLLED (int row = 0; row < 2 * M; row++) peaks[row] = -1e30f;
    }

    // Turns scores into weights, and rescales what has been mixed so far to match.
    template <int N>
    DEVICE void weigh(float (&scores)[M][N][4], float scale) {
        UNROLLED (int row = 0; row < 2 * M; row++) {
            const int m = row / 2, pair = row % 2 * 2;
            float peak = -INFINITY;
            UNROLLED (int n = 0; n < N; n++) {
                peak = fmaxf(peak, fmaxf(scores[m][n][pair], scores[m][n][pair + 1]));
            }
            peak = fmaxf(peak, shuffle_xor(peak, 1));
            peak = fmaxf(peak, shuffle_xor(peak, 2));
            peak = fmaxf(peaks[row], peak * scale);
            const float decay = fast_exp2(peaks[row] - peak);
            peaks[row] = peak;
            totals[row] *= decay;
            UNROLLED (int i = pair; i < pair + 2; i++) {
                UNROLLED (int n = 0; n < N; n++) {
                    scores[m][n][i] = fast_exp2(fmaf(scores[m][n][i], scale, -peak));
                    totals[row] += scores[m][n][i];
                }
                UNROLLED (int n = 0; n < DEPTH / 8; n++) mixed[m][n][i] *= decay;
            }
        }
    }

    // Two fragments of sums side by side have the layout of one left operand.
    template <int N>
    DEVICE void mix(const float (&weights)[M][N][4], Tile<DEPTH> values) {
        UNROLLED (int n = 0; n < N; n += 2) {
            u32 rows[M][4];
            UNROLLED (int m = 0; m < M; m++) {
                UNROLLED (int i = 0; i < 4; i++) {
                    const float (&four)[4] = weights[m][n + i / 2];
                    rows[m][i] = pack_bf16(four[i % 2 * 2], four[i % 2 * 2 + 1]);
                }
            }
            UNROLLED (int chunk = 0; chunk < DEPTH / 8; chunk += 2) {
                u32 columns[4];
                const bf16* own = values.at(lane() % 16, chunk + lane() / 16);
                load_matrices_transposed(columns, own + 8 * n * DEPTH);
                UNROLLED (int m = 0; m < M; m++) {
                    multiply_add(mixed[m][chunk], rows[m], columns[0], columns[1]);
                    multiply_add(mixed[m][chunk + 1], rows[m], columns[2], columns[3]);
                }
            }
        }
    }
};
