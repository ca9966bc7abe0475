// Causal attention over pages. A block takes sixteen queries that share a KV head. Its warps
// split the keys in runs of a fixed length, and their softmaxes are merged in a fixed order, so
// a query's bits do not depend on whether it is decoded alone or among a prompt's.

#include "softmax.cuh"

constexpr int PAGE_TOKENS = 64, BLOCK_N = 32, BLOCK_Q = 16, WARPS = TILE_THREADS / 32;

// A pair is one query: a token of a chunk, with one of the heads that share a KV head.
struct Work {
    u32 first_row, first_position, first_pair, pair_end;
    // Where in the plan the sequence's pages are listed.
    u32 table;
};

struct PagedArguments {
    Rows query, key, value, output;
    // This layer of the first page, as [token, key or value, head, feature].
    bf16* pages;
    i64 page_stride;
    // Each row's slot, then each block's work.
    const u32* plan;
    int rows, kv_heads, heads_per_kv;
    // A multiple of 8.
    int head_dim;
    float scale;
};

DEVICE bf16* slot_at(const PagedArguments& a, u32 page, int token) {
    return a.pages + page * a.page_stride + token * 2 * a.kv_heads * a.head_dim;
}

KERNEL(store_kv, PagedArguments, THREADS) {
    const int width = a.kv_heads * a.head_dim;
    const GridIndex at(width);
    if (at.row >= a.rows) return;
    bf16* to = slot_at(a, a.plan[at.row] / PAGE_TOKENS, a.plan[at.row] % PAGE_TOKENS) + at.column;
    store(to, 8, load(a.key[at.row] + at.column, 8));
    store(to + width, 8, load(a.value[at.row] + at.column, 8));
}

template <int HEAD_DIM>
DEVICE void paged_attention(const PagedArguments& a) {
    constexpr int CHUNKS = HEAD_DIM / 8, STRIDE = HEAD_DIM + 8;
    const Work work = reinterpret_cast<const Work*>(a.plan + a.rows)[blockIdx.x];
    const auto position = [&](u32 pair) {
        return int(work.first_position + pair / a.heads_per_kv);
    };
    const auto head_of = [&](const Rows& rows, u32 pair) {
        return rows[work.first_row + pair / a.heads_per_kv] +
               (blockIdx.y * a.heads_per_kv + pair % a.heads_per_kv) * a.head_dim;
    };
    const Tile<HEAD_DIM> queries = {shared_memory<bf16>()};
    const Tile<HEAD_DIM> keys = queries.after(BLOCK_Q + 2 * BLOCK_N * warp()),
                      values = keys.after(BLOCK_N);
    const int chunk = threadIdx.x % CHUNKS, visible = position(work.pair_end - 1) + 1;
    const bool is_in_head = 8 * chunk < a.head_dim;
    for (int row = queries.thread_row(); row < BLOCK_Q; row += queries.PASS_ROWS) {
        const u32 pair = work.first_pair + row;
        cp_async(queries.at(row, chunk), head_of(a.query, pair) + 8 * chunk,
                   is_in_head && pair < work.pair_end);
    }
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();

    const auto fetch = [&](Tile<HEAD_DIM> tile, int first, int head) {
        if (first < visible) {
            const u32 page = a.plan[work.table + first / PAGE_TOKENS];
            for (int row = lane() / CHUNKS; row < BLOCK_N; row += 32 / CHUNKS) {
                const bf16* from =
                    slot_at(a, page, first % PAGE_TOKENS + row) + head * a.head_dim;
                cp_async(tile.at(row, chunk), from + 8 * chunk,
                           is_in_head && first + row < visible);
            }
        }
        cp_async_commit();
    };
    OnlineSoftmax<HEAD_DIM, 1> softmax;
    fetch(keys, BLOCK_N * warp(), blockIdx.y);
    for (int first = BLOCK_N * warp(); first < visible; first += BLOCK_N * WARPS) {
        fetch(values, first, a.kv_heads + blockIdx.y);
        cp_async_wait<1>();
        __syncwarp();
        float scores[1][BLOCK_N / 8][4] = {};
        warp_gemm(scores, queries, keys, a.head_dim);
        __syncwarp();
        fetch(keys, first + BLOCK_N * WARPS, blockIdx.y);
        UNROLLED (int i = 0; i < 4; i++) {
            const int last = position(work.first_pair + lane() / 4 + i / 2 * 8);
            UNROLLED (int n = 0; n < BLOCK_N / 8; n++) {
                if (first + 8 * n + lane() % 4 * 2 + i % 2 > last) scores[0][n][i] = -INFINITY;
            }
        }
        softmax.update(scores, a.scale * LOG2_E);
        cp_async_wait<1>();
        __syncwarp();
        softmax.accumulate(scores, values);
        __syncwarp();
    }

    // Each row of staging ends in its row max and its row sum.
    __syncthreads();
    const auto staged = [](int warp, int row) {
        return shared_memory<float>() + (warp * BLOCK_Q + row) * STRIDE;
    };
    store_acc(softmax.acc, staged(warp(), 0), STRIDE);
    UNROLLED (int half = 0; half < 2; half++) {
        float* end = staged(warp(), 8 * half + lane() / 4) + HEAD_DIM;
        const float total = warp_reduce_sum<4>(softmax.row_sum[half]);
        if (lane() % 4 == 0) end[0] = softmax.row_max[half], end[1] = total;
    }
    __syncthreads();
    for (int row = queries.thread_row(); row < BLOCK_Q; row += queries.PASS_ROWS) {
        if (!is_in_head || work.first_pair + row >= work.pair_end) return;
        float max_score = -INFINITY, total = 0;
        UNROLLED (int w = 0; w < WARPS; w++) max_score = fmaxf(max_score, staged(w, row)[HEAD_DIM]);
        Vec8 y = {};
        UNROLLED (int w = 0; w < WARPS; w++) {
            const float rescale = fast_exp2(staged(w, row)[HEAD_DIM] - max_score);
            total = fmaf(staged(w, row)[HEAD_DIM + 1], rescale, total);
            combine(y, load(staged(w, row) + 8 * chunk, 8),
                    [&](float sum, float part) { return fmaf(part, rescale, sum); });
        }
        UNROLLED (int i = 0; i < 8; i++) y[i] = __fdividef(y[i], total);
        store(head_of(a.output, work.first_pair + row) + 8 * chunk, 8, y);
    }
}

KERNEL(paged_attention_64, PagedArguments, TILE_THREADS) { paged_attention<64>(a); }
KERNEL(paged_attention_128, PagedArguments, TILE_THREADS) { paged_attention<128>(a); }
