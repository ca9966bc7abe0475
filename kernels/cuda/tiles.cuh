// Tiles in shared memory, and their products on tensor cores.
//
// A warp holds sums as [M][N][4]: fragment (m, n) is 16 rows by 8 columns, of which lane l has row
// l / 4 (elements 0, 1) and row l / 4 + 8 (elements 2, 3), at columns 2·(l % 4) and the next.
#pragma once

#include "values.cuh"

// Four warps make a block.
constexpr int TILE_THREADS = 128;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Rows of COLUMNS values, in chunks of eight. A row's chunks are permuted by its number, so that
// one chunk of eight consecutive rows covers every bank.
template <int COLUMNS>
struct Tile {
    static constexpr int CHUNKS = COLUMNS / 8;
    // A block moves this many rows at once, each thread keeping to one chunk.
    static constexpr int PASS_ROWS = TILE_THREADS / CHUNKS;
    bf16* values;

    DEVICE bf16* at(int row, int chunk) const {
        return values + row * COLUMNS + 8 * (chunk ^ (row & 7));
    }
    DEVICE Tile after(int rows) const { return {values + rows * COLUMNS}; }
    static DEVICE int own_row() { return threadIdx.x / CHUNKS; }
    static DEVICE int own_chunk() { return threadIdx.x % CHUNKS; }
};

// sums += left · rightᵀ, over the first 16·M rows of `left` and the first 8·N of `right`. Columns
// past `depth` must be zero, and are passed over.
template <int M, int N, int DEPTH>
DEVICE void multiply_tiles(float (&sums)[M][N][4], Tile<DEPTH> left, Tile<DEPTH> right,
                           int depth = DEPTH) {
    UNROLLED (int chunk = 0; chunk < DEPTH / 8; chunk += 2) {
        if (8 * chunk >= depth) break;
        u32 rows[M][4];
        UNROLLED (int m = 0; m < M; m++) {
            load_matrices(rows[m], left.at(lane() % 16, chunk + lane() / 16) + 16 * m * DEPTH);
        }
        const bf16* own = right.at(lane() % 8 + lane() / 16 * 8, chunk + lane() / 8 % 2);
        UNROLLED (int n = 0; n < N; n += 2) {
            u32 columns[4];
            load_matrices(columns, own + 8 * n * DEPTH);
            UNROLLED (int m = 0; m < M; m++) {
                multiply_add(sums[m][n], rows[m], columns[0], columns[1]);
                multiply_add(sums[m][n + 1], rows[m], columns[2], columns[3]);
            }
        }
    }
}

// Writes a warp's sums to shared memory as an ordinary matrix.
template <int M, int N>
DEVICE void stage_sums(const float (&sums)[M][N][4], float* corner, int stride) {
    UNROLLED (int row = 0; row < 2 * M; row++) {
        float* to = corner + (8 * row + lane() / 4) * stride + lane() % 4 * 2;
        UNROLLED (int n = 0; n < N; n++) {
            to[8 * n] = sums[row / 2][n][row % 2 * 2];
            to[8 * n + 1] = sums[row / 2][n][row % 2 * 2 + 1];
        }
    }
}
