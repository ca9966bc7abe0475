// Blocks, warps and their instructions. Each thread is a fibre that runs until it must wait.
//
// A warp runs all the way to its next barrier before another starts, so a missing barrier shows in
// one order or its reverse. EMULATOR_ORDER is `forward`, `reverse` or `shuffled`.
// Register layouts are those of the PTX manual's sections on mma.m16n8k16 and ldmatrix.

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "ptx.cuh"

Extent threadIdx, blockIdx, gridDim;
char* shared_bytes;

// Saves the running fibre's stack pointer in `from`, and returns on the stack `to`. It is faster than
// longjmp, and far faster than swapcontext, which makes a system call.
extern "C" void switch_stack(void** from, void* to);
constexpr size_t SAVED_REGISTERS = 6;
asm(R"(
    .pushsection .text
switch_stack:
    .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
    .endr
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
    .endr
    ret
    .popsection
)");

namespace {

constexpr size_t MAX_THREADS = 1024, MAX_SHARED = 100 << 10, MAX_PENDING_MMAS = 16;
// Not a power of two, or the lanes' stacks would compete for the same cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 1088;

struct Thread;
using Collective = void (*)(Thread* lanes);

struct Copy {
    void* to;
    const void* from;
    size_t group;
};

struct Thread {
    void* stack;
    unsigned index;
    // The lane that runs when this one waits. After a warp's last lane the scheduler runs.
    Thread* next;
    bool is_done;
    // What it waits for with its warp. Null at a barrier.
    Collective collective;
    void* result;
    const void* operand;
    int shuffle_mask;
    // How many it has started since it last waited.
    unsigned num_mmas;
    std::deque<Copy> copies;
    size_t groups;
};

// The operands of one mma, by lane.
struct Mma {
    float* acc[32];
    u32 a[4][32], b[2][32];
};

Thread threads[MAX_THREADS];
// A warp's MMAs run when its lanes next meet, since switching fibres costs more than they do.
Mma mmas[MAX_PENDING_MMAS];
Thread* running;
void* scheduler;
std::function<void()> body;
size_t shared_size;

// Saves the running fibre in `from`, and runs `next`, or the scheduler if that is null.
void switch_to(Thread* next, void*& from) {
    running = next;
    if (next) threadIdx.x = next->index;
    switch_stack(&from, next ? next->stack : scheduler);
}

void wait_for(Collective collective) {
    running->collective = collective;
    switch_to(running->next, running->stack);
}

void join_collective(Collective collective, void* result, const void* operand) {
    running->result = result;
    running->operand = operand;
    wait_for(collective);
}

void fibre() {
    for (;;) {
        wait_for(nullptr);
        body();
        require(running->copies.empty(), "a thread ended with copies under way");
        running->is_done = true;
    }
}

// Gives each of the first `count` threads a stack, and runs it to its first wait.
void start_fibres(unsigned count) {
    static unsigned started;
    for (; started < count; started++) {
        void** end = reinterpret_cast<void**>(new char[STACK_BYTES] + STACK_BYTES);
        // The last slot stands for the return address of a call, which the stack's alignment needs.
        end[-1] = nullptr;
        end[-2] = reinterpret_cast<void*>(fibre);
        threads[started].index = started;
        threads[started].stack = end - 2 - SAVED_REGISTERS;
        switch_to(&threads[started], scheduler);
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

void run_mma(const Mma& mma) {
    using Row = float __attribute__((vector_size(8 * sizeof(float))));
    const auto widen = [](u32 pair, int half) {
        return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
    };
    // a[half][fragment][lane] keeps the registers' order, so that widening it is one vector loop.
    float a[2][4][32];
    Row b[16], product[16] = {};
    for (int half = 0; half < 2; half++) {
        for (int i = 0; i < 4; i++) {
            for (int lane = 0; lane < 32; lane++) a[half][i][lane] = widen(mma.a[i][lane], half);
        }
    }
#pragma GCC unroll 16
    for (int k = 0; k < 16; k++) {
        for (int column = 0; column < 8; column++) {
            b[k][column] = widen(mma.b[k / 8][4 * column + k % 8 / 2], k % 2);
        }
    }
    for (int k = 0; k < 16; k++) {
        for (int row = 0; row < 16; row++) {
            product[row] += a[k % 2][row / 8 + k / 8 * 2][row % 8 * 4 + k % 8 / 2] * b[k];
        }
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; lane++) {
        float* acc = mma.acc[lane];
        for (int i = 0; i < 4; i++) acc[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }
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
        const unsigned num_mmas = lanes->num_mmas;
        const auto agrees = [&](Thread& lane) {
            return lane.collective == lanes->collective && std::exchange(lane.num_mmas, 0) == num_mmas;
        };
        require(std::all_of(lanes, lanes + 32, agrees),
                "a warp's lanes are at different instructions");
        std::for_each(mmas, mmas + num_mmas, run_mma);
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

void run_shuffle(Thread* lanes) {
    for (int lane = 0; lane < 32; lane++) {
        memcpy(lanes[lane].result, lanes[lane ^ lanes[lane].shuffle_mask].operand, sizeof(float));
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
    require(running->num_mmas < MAX_PENDING_MMAS, "too many MMAs follow one another");
    Mma& mma = mmas[running->num_mmas++];
    const unsigned lane = threadIdx.x % 32;
    mma.acc[lane] = acc;
    for (int i = 0; i < 4; i++) mma.a[i][lane] = a[i];
    mma.b[0][lane] = b0, mma.b[1][lane] = b1;
}

float shuffle_xor(float value, int lanes) {
    float theirs;
    running->shuffle_mask = lanes;
    join_collective(run_shuffle, &theirs, &value);
    return theirs;
}

// A copy may land at any time until it is waited for, so until then its target holds NaN.
void cp_async(void* to, const void* from, bool wanted) {
    static const char ZEROS[16] = {};
    require_shared_chunk(to);
    require(reinterpret_cast<size_t>(from) % 16 == 0, "cp.async's source is misaligned");
    if (wanted) require_device_memory(from, 16);
    memset(to, POISON, 16);
    running->copies.push_back({to, wanted ? from : ZEROS, running->groups});
}

void cp_async_commit() { running->groups++; }

void finish_copies(size_t pending) {
    auto& copies = running->copies;
    for (; !copies.empty() && copies.front().group + pending < running->groups; copies.pop_front()) {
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
