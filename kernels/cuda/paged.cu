// Causal attention over pages. A block takes sixteen queries that share a head of keys. Its warps
// deal out the keys in runs of a fixed length, and their softmaxes are joined in a fixed order, so
// a query's bits do not depend on whether it is decoded alone or among a prompt's.

#include "softmax.cuh"

constexpr int PAGE_TOKENS = 64, RUN_KEYS = 32, PAIRS = 16, WARPS = TILE_THREADS / 32;

// A pair is a token of a chunk with one of the heads that share keys, and they are counted that
// way.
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
    int rows, key_heads, heads_per_key;
    // A multiple of 8.
    int head_width;
    float scale;
};

DEVICE bf16* slot_at(const PagedArguments& a, u32 page, int token) {
    return a.pages + page * a.page_stride + token * 2 * a.key_heads * a.head_width;
}

KERNEL(store_in_pages, PagedArguments, THREADS) {
    const int width = a.key_heads * a.head_width;
    const Place at(width);
    if (at.row >= a.rows) return;
    bf16* to = slot_at(a, a.plan[at.row] / PAGE_TOKENS, a.plan[at.row] % PAGE_TOKENS) + at.column;
    store(to, 8, load(a.key[at.row] + at.column, 8));
    store(to + width, 8, load(a.value[at.row] + at.column, 8));
}

template <int DEPTH>
DEVICE void attend_paged(const PagedArguments& a) {
    constexpr int CHUNKS = DEPTH / 8, STRIDE = DEPTH + 8;
    const Work work = reinterpret_cast<const Work*>(a.plan + a.rows)[blockIdx.x];
    const auto position = [&](u32 pair) {
        return int(work.first_position + pair / a.heads_per_key);
    };
    const auto head_of = [&](const Rows& rows, u32 pair) {
        return rows[work.first_row + pair / a.heads_per_key] +
               (blockIdx.y * a.heads_per_key + pair % a.heads_per_key) * a.head_width;
    };
    const Tile<DEPTH> queries = {shared_memory<bf16>()};
    const Tile<DEPTH> keys = queries.after(PAIRS + 2 * RUN_KEYS * warp()),
                      values = keys.after(RUN_KEYS);
    const int chunk = threadIdx.x % CHUNKS, visible = position(work.pair_end - 1) + 1;
    const bool is_in_head = 8 * chunk < a.head_width;
    for (int row = queries.own_row(); row < PAIRS; row += queries.PASS_ROWS) {
        const u32 pair = work.first_pair + row;
        copy_async(queries.at(row, chunk), head_of(a.query, pair) + 8 * chunk,
                   is_in_head && pair < work.pair_end);
    }
    commit_copies();
    wait_copies<0>();
    __syncthreads();

    const auto fetch = [&](Tile<DEPTH> tile, int first, int head) {
        if (first < visible) {
            const u32 page = a.plan[work.table + first / PAGE_TOKENS];
            for (int row = lane() / CHUNKS; row < RUN_KEYS; row += 32 / CHUNKS) {
                const bf16* from =
                    slot_at(a, page, first % PAGE_TOKENS + row) + head * a.head_width;
                copy_async(tile.at(row, chunk), from + 8 * chunk,
                           is_in_head && first + row < visible);
            }
        }
        commit_copies();
    };
    Softmax<DEPTH, 1> softmax;
    fetch(keys, RUN_KEYS * warp(), blockIdx.y);
    for (int first = RUN_KEYS * warp(); first < visible; first += RUN_KEYS * WARPS) {
        fetch(values, first, a.key_heads + blockIdx.y);
        wait_copies<1>();
        __syncwarp();
        float scores[1][RUN_KEYS / 8][4] = {};
        multiply_tiles(scores, queries, keys, a.head_width);
        __syncwarp();
        fetch(keys, first + RUN_KEYS * WARPS, blockIdx.y);
        UNROLLED (int i = 0; i < 4; i++) {
            const int last = position(work.first_pair + lane() / 4 + i / 2 * 8);
            UNROLLED (int n = 0; n < RUN_KEYS / 8; n++) {
                if (first + 8 * n + lane() % 4 * 2 + i % 2 > last) scores[0][n][i] = -INFINITY;
            }
        }
        softmax.weigh(scores, a.scale * LOG2_E);
        wait_copies<1>();
        __syncwarp();
        softmax.mix(scores, values);
        __syncwarp();
    }

    // Each row of staging ends in its peak and its total.
    __syncthreads();
    const auto staged = [](int warp, int row) {
        return shared_memory<float>() + (warp * PAIRS + row) * STRIDE;
    };
    stage_sums(softmax.mixed, staged(warp(), 0), STRIDE);
    UNROLLED (int half = 0; half < 2; half++) {
        float* end = staged(warp(), 8 * half + lane() / 4) + DEPTH;
        const float total = lane_sum<4>(softmax.totals[half]);
        if (lane() % 4 == 0) end[0] = softmax.peaks[half], end[1] = total;
    }
    __syncthreads();
    for (int row = queries.own_row(); row < PAIRS; row += queries.PASS_ROWS) {
        if (!is_in_head || work.first_pair + row >= work.pair_end) return;
        float peak = -INFINITY, total = 0;
        UNROLLED (int own = 0; own < WARPS; own++) peak = fmaxf(peak, staged(own, row)[DEPTH]);
        Eight y = {};
        UNROLLED (int own = 0; own < WARPS; own++) {
            const float decay = fast_exp2(staged(own, row)[DEPTH] - peak);
            total = fmaf(staged(own, row)[DEPTH + 1], decay, total);
            combine(y, load(staged(own, row) + 8 * chunk, 8),
                    [&](float sum, float part) { return fmaf(part, decay, sum); });
        }
        UNROLLED (int i = 0; i < 8; i++) y[i] = __fdividef(y[i], total);
        store(head_of(a.output, work.first_pair + row) + 8 * chunk, 8, y);
    }
}

KERNEL(paged_attention_64, PagedArguments, TILE_THREADS) { attend_paged<64>(a); }
KERNEL(paged_attention_128, PagedArguments, TILE_THREADS) { attend_paged<128>(a); }
