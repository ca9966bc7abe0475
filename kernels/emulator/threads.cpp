// Blocks, warps and their instructions. Each thread is a fibre that runs until it must wait.
//
// A warp runs all the way to its next barrier before another starts, so a missing barrier shows in
// one order or its reverse. EMULATOR_ORDER is `forward`, `reverse` or `shuffled`.
// Register layouts are those of the PTX manual's sections on mma.m16n8k16 and ldmatrix.

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "ptx.cuh"

Extent threadIdx, blockIdx, gridDim;
char* shared_bytes;

namespace {

constexpr size_t MAX_THREADS = 1024, MAX_SHARED = 100 << 10;
// Not a power of two, or the lanes' stacks would compete for the same cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 1088;

struct Thread;
using Collective = void (*)(Thread* lanes);

struct Copy {
    void* to;
    const void* from;
    size_t group;
};

// The buffer of __builtin_setjmp, which is several times as fast as the C library's.
using Context = void* [5];

struct Thread {
    Context context;
    // The lane that runs when this one waits. After a warp's last lane the scheduler runs.
    Thread* next;
    bool is_done;
    // What it waits for with its warp. Null at a barrier.
    Collective collective;
    void* result;
    const void* operand;
    u32 words[2];
    std::deque<Copy> copies;
    size_t groups;
};

Thread threads[MAX_THREADS];
Context scheduler;
std::function<void()> body;
size_t shared_size;

Thread& self() { return threads[threadIdx.x]; }

// GCC forbids __builtin_longjmp in a function that calls __builtin_setjmp.
[[gnu::noinline]] void jump(Context to) { __builtin_longjmp(to, 1); }

// Saves the running fibre in `from`, and runs `next`, or the scheduler if that is null.
void switch_to(Thread* next, Context from) {
    if (next) threadIdx.x = next - threads;
    if (!__builtin_setjmp(from)) jump(next ? next->context : scheduler);
}

void wait_for(Collective collective) {
    self().collective = collective;
    switch_to(self().next, self().context);
}

void join_collective(Collective collective, void* result, const void* operand, u32 a = 0, u32 b = 0) {
    self().result = result;
    self().operand = operand;
    self().words[0] = a;
    self().words[1] = b;
    wait_for(collective);
}

void fibre() {
    for (;;) {
        wait_for(nullptr);
        body();
        require(self().copies.empty(), "a thread ended with copies under way");
        self().is_done = true;
    }
}

// Gives each of the first `count` threads a stack, and runs it to its first wait.
void start_fibres(unsigned count) {
    static unsigned started;
    static ucontext_t start;
    for (; started < count; started++) {
        threadIdx.x = started;
        getcontext(&start);
        start.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
        makecontext(&start, fibre, 0);
        if (!__builtin_setjmp(scheduler)) setcontext(&start);
    }
}

std::vector<unsigned> in_order(unsigned count) {
    static const std::string order = getenv("EMULATOR_ORDER") ?: "shuffled";
    static std::minstd_rand random;
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order == "reverse") std::reverse(indices.begin(), indices.end());
    if (order == "shuffled") std::shuffle(indices.begin(), indices.end(), random);
    return indices;
}

void run_warp(unsigned first, const std::vector<unsigned>& lane_order) {
    Thread* lanes = threads + first;
    Thread* head = nullptr;
    for (int i = 31; i >= 0; i--) {
        Thread& lane = lanes[lane_order[i]];
        lane.next = std::exchange(head, &lane);
    }
    for (;;) {
        switch_to(head, scheduler);
        const auto agrees = [&](Thread& lane) { return lane.collective == lanes->collective; };
        require(std::all_of(lanes, lanes + 32, agrees),
                "a warp's lanes are at different instructions");
        if (!lanes->collective) return;
        lanes->collective(lanes);
    }
}

void run_block(unsigned count) {
    std::for_each(threads, threads + count, [](Thread& thread) { thread.is_done = false; });
    for (unsigned done = 0; done < count;) {
        const auto lane_order = in_order(32);
        for (unsigned warp : in_order(count / 32)) run_warp(32 * warp, lane_order);
        done = std::count_if(threads, threads + count, [](Thread& one) { return one.is_done; });
        require(done == 0 || done == count, "only part of a block reached a barrier");
    }
}

void require_shared_chunk(const void* start) {
    const size_t offset = static_cast<const char*>(start) - shared_bytes;
    require(offset < shared_size && offset % 16 == 0, "a shared address is misaligned or outside");
}

template <bool TRANSPOSED>
void run_ldmatrix(Thread* lanes) {
    for (int lane = 0; lane < 32; lane++) require_shared_chunk(lanes[lane].operand);
    for (int lane = 0; lane < 32; lane++) {
        for (int matrix = 0; matrix < 4; matrix++) {
            const auto element = [&](int row, int column) -> u32 {
                if (TRANSPOSED) std::swap(row, column);
                return static_cast<const uint16_t*>(lanes[8 * matrix + row].operand)[column];
            };
            static_cast<u32*>(lanes[lane].result)[matrix] =
                element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
        }
    }
}

void run_mma(Thread* lanes) {
    using Row = float __attribute__((vector_size(8 * sizeof(float))));
    float a[16][16];
    Row b[16], product[16] = {};
    const auto unpack = [](u32 pair, auto& low, auto& high) {
        low = __uint_as_float(pair << 16), high = __uint_as_float(pair & 0xffff0000);
    };
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane / 4, pair = lane % 4 * 2;
        const u32* fragment = static_cast<const u32*>(lanes[lane].operand);
        for (int i = 0; i < 4; i++) {
            float* to = &a[group + i % 2 * 8][pair + i / 2 * 8];
            unpack(fragment[i], to[0], to[1]);
        }
        for (int i = 0; i < 2; i++) {
            unpack(lanes[lane].words[i], b[pair + 8 * i][group], b[pair + 8 * i + 1][group]);
        }
    }
    for (int k = 0; k < 16; k++) {
        for (int row = 0; row < 16; row++) product[row] += a[row][k] * b[k];
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; lane++) {
        float* acc = static_cast<float*>(lanes[lane].result);
        for (int i = 0; i < 4; i++) acc[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
}

void run_shuffle(Thread* lanes) {
    for (int lane = 0; lane < 32; lane++) {
        memcpy(lanes[lane].result, lanes[lane ^ lanes[lane].words[0]].operand, sizeof(float));
    }
}

}  // namespace

void __syncthreads() { wait_for(nullptr); }
void __syncwarp() {
    wait_for([](Thread*) {});
}
void ldmatrix_x4(u32 (&to)[4], const void* row) { join_collective(run_ldmatrix<false>, to, row); }
void ldmatrix_x4_trans(u32 (&to)[4], const void* row) {
    join_collective(run_ldmatrix<true>, to, row);
}

void mma_m16n8k16(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    join_collective(run_mma, acc, a, b0, b1);
}

float shuffle_xor(float value, int lanes) {
    float theirs;
    join_collective(run_shuffle, &theirs, &value, lanes);
    return theirs;
}

// A copy may land at any time until it is waited for, so until then its target holds NaN.
void cp_async(void* to, const void* from, bool wanted) {
    static const char ZEROS[16] = {};
    require_shared_chunk(to);
    require(reinterpret_cast<size_t>(from) % 16 == 0, "cp.async's source is misaligned");
    if (wanted) require_device_memory(from, 16);
    memset(to, POISON, 16);
    self().copies.push_back({to, wanted ? from : ZEROS, self().groups});
}

void cp_async_commit() { self().groups++; }

void finish_copies(size_t pending) {
    auto& copies = self().copies;
    for (; !copies.empty() && copies.front().group + pending < self().groups; copies.pop_front()) {
        memcpy(copies.front().to, copies.front().from, 16);
    }
}

void run_grid(const CUfunc_st& kernel, Extent grid, size_t bytes, const void* arguments) {
    alignas(128) static char shared[GUARD_BYTES + MAX_SHARED + GUARD_BYTES];
    shared_bytes = shared + GUARD_BYTES;
    shared_size = bytes;
    gridDim = grid;
    body = [&] { kernel.run(arguments); };
    start_fibres(kernel.threads);
    for (unsigned block : in_order(grid.x * grid.y * grid.z)) {
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        memset(shared, POISON, bytes + 2 * GUARD_BYTES);
        run_block(kernel.threads);
        require(
            is_untouched(shared, GUARD_BYTES) && is_untouched(shared_bytes + bytes, GUARD_BYTES),
            "a kernel wrote outside its shared memory");
    }
}
