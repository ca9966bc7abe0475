// Tiles in shared memory, and their GEMMs on tensor cores.
//
// A warp holds accumulators as [M][N][4]: fragment (m, n) is 16 rows by 8 columns, of which lane l
// has row l / 4 (elements 0, 1) and row l / 4 + 8 (elements 2, 3), at columns 2·(l % 4) and the
// next.
#pragma once

#include "values.cuh"

// Four warps make a block.
constexpr int TILE_THREADS = 128;

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }

// Rows of COLUMNS values, in chunks of eight. A row's chunks are XOR-swizzled, so that
// one chunk of eight consecutive rows covers every bank.
template <int COLUMNS>
struct Tile {
    static constexpr int CHUNKS = COLUMNS / 8;
    // A block moves this many rows at once, each thread keeping to one chunk.
    static constexpr int PASS_ROWS = TILE_THREADS / CHUNKS;
    bf16* values;

    DEVICE bf16* at(int row, int chunk) const {
        return values + row * COLUMNS + 8 * (chunk ^ (CHUNKS >= 8 ? row & 7 : row >> 1 & 3));
    }
    // The same as at(row + rows, chunk + chunks), where `chunks` has no bit in common with `chunk`.
    // If those two are constants, most of the address becomes an instruction's immediate offset.
    DEVICE bf16* at(int row, int chunk, int rows, int chunks) const {
        return at(row + rows % 8, chunk + chunks % 8) + rows / 8 * 8 * COLUMNS + chunks / 8 * 64;
    }
    DEVICE Tile after(int rows) const { return {values + rows * COLUMNS}; }
    static DEVICE int thread_row() { return threadIdx.x / CHUNKS; }
    static DEVICE int thread_chunk() { return threadIdx.x % CHUNKS; }
};

// acc += a · bᵀ, over the first 16·M rows of `a`, the first 8·N of `b`, and the sixteen columns
// from `chunk` on.
template <int M, int N, int BLOCK_K>
DEVICE void warp_gemm_step(float (&acc)[M][N][4], Tile<BLOCK_K> a, Tile<BLOCK_K> b, int chunk) {
    u32 a_frag[M][4];
    UNROLLED (int m = 0; m < M; m++) {
        ldmatrix_x4(a_frag[m], a.at(lane() % 16, lane() / 16, 16 * m, chunk));
    }
    const bf16* b_row = b.at(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2, 0, chunk);
    UNROLLED (int n = 0; n < N; n += 2) {
        u32 b_frag[4];
        ldmatrix_x4(b_frag, b_row + 8 * n * BLOCK_K);
        UNROLLED (int m = 0; m < M; m++) {
            mma_m16n8k16(acc[m][n], a_frag[m], b_frag[0], b_frag[1]);
            mma_m16n8k16(acc[m][n + 1], a_frag[m], b_frag[2], b_frag[3]);
        }
    }
    mma_wait();
}

// The same over all columns. Those past `k` must be zero, and are passed over. A whole tile has no
// branch between its steps, so that one step's loads overlap the MMAs of the one before.
template <int M, int N, int BLOCK_K>
DEVICE void warp_gemm(float (&acc)[M][N][4], Tile<BLOCK_K> a, Tile<BLOCK_K> b, int k = BLOCK_K) {
    if (k >= BLOCK_K) {
        UNROLLED (int chunk = 0; chunk < BLOCK_K / 8; chunk += 2) warp_gemm_step(acc, a, b, chunk);
    } else {
#pragma unroll 1
        for (int chunk = 0; 8 * chunk < k; chunk += 2) warp_gemm_step(acc, a, b, chunk);
    }
}

// Writes a warp's accumulators to shared memory as an ordinary matrix.
template <int M, int N>
DEVICE void store_acc(const float (&acc)[M][N][4], float* corner, int stride) {
    UNROLLED (int row = 0; row < 2 * M; row++) {
        float* to = corner + (8 * row + lane() / 4) * stride + lane() % 4 * 2;
        UNROLLED (int n = 0; n < N; n++) {
            to[8 * n] = acc[row / 2][n][row % 2 * 2];
            to[8 * n + 1] = acc[row / 2][n][row % 2 * 2 + 1];
        }
    }
}
