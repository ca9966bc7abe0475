// FlashAttention's online softmax for a warp, over one tile of keys at a time.
#pragma once

#include "tiles.cuh"

// The state of a lane's 2·M queries. Four lanes share each, and keep a part of its row sum.
template <int HEAD_DIM, int M>
struct OnlineSoftmax {
    float acc[M][HEAD_DIM / 8][4] = {};
    float row_max[2 * M], row_sum[2 * M] = {};

    // Finite, so that a query that has seen no key yet gives no NaN.
    DEVICE OnlineSoftmax() {
        UNROLLED (int row = 0; row < 2 * M; row++) row_max[row] = -1e30f;
    }

    // Turns scores into weights, and rescales the accumulators to match.
    template <int N>
    DEVICE void update(float (&scores)[M][N][4], float scale) {
        UNROLLED (int row = 0; row < 2 * M; row++) {
            const int m = row / 2, pair = row % 2 * 2;
            float max_score = -INFINITY;
            UNROLLED (int n = 0; n < N; n++) {
                max_score = fmaxf(max_score, fmaxf(scores[m][n][pair], scores[m][n][pair + 1]));
            }
            max_score = fmaxf(max_score, shuffle_xor(max_score, 1));
            max_score = fmaxf(max_score, shuffle_xor(max_score, 2));
            max_score = fmaxf(row_max[row], max_score * scale);
            const float rescale = fast_exp2(row_max[row] - max_score);
            row_max[row] = max_score;
            row_sum[row] *= rescale;
            UNROLLED (int i = pair; i < pair + 2; i++) {
                UNROLLED (int n = 0; n < N; n++) {
                    scores[m][n][i] = fast_exp2(fmaf(scores[m][n][i], scale, -max_score));
                    row_sum[row] += scores[m][n][i];
                }
                UNROLLED (int n = 0; n < HEAD_DIM / 8; n++) acc[m][n][i] *= rescale;
            }
        }
    }

    // acc += P · V. Two accumulator fragments side by side have the layout of one A operand.
    template <int N>
    DEVICE void accumulate(const float (&weights)[M][N][4], Tile<HEAD_DIM> values) {
        UNROLLED (int n = 0; n < N; n += 2) {
            u32 p_frag[M][4];
            UNROLLED (int m = 0; m < M; m++) {
                UNROLLED (int i = 0; i < 4; i++) {
                    const float (&four)[4] = weights[m][n + i / 2];
                    p_frag[m][i] = pack_bf16(four[i % 2 * 2], four[i % 2 * 2 + 1]);
                }
            }
            UNROLLED (int chunk = 0; chunk < HEAD_DIM / 8; chunk += 2) {
                u32 v_frag[4];
                const bf16* v_row = values.at(lane() % 16, chunk + lane() / 16);
                ldmatrix_x4_trans(v_frag, v_row + 8 * n * HEAD_DIM);
                UNROLLED (int m = 0; m < M; m++) {
                    mma_m16n8k16(acc[m][chunk], p_frag[m], v_frag[0], v_frag[1]);
                    mma_m16n8k16(acc[m][chunk + 1], p_frag[m], v_frag[2], v_frag[3]);
                }
            }
        }
        mma_wait();
    }
};
