// All that the kernels ask of the hardware beyond plain C++. The emulator supplies the same names.
#pragma once

using u32 = unsigned;
using i64 = long long;

// NVRTC has no math.h.
#define INFINITY __uint_as_float(0x7f800000)
#define NAN __uint_as_float(0x7fffffff)

// A kernel takes one struct, which has a twin in Rust, and always runs with `threads` threads.
#define KERNEL(name, Arguments, threads)                     \
    extern "C" __global__ void __launch_bounds__(threads, 1) \
        name(const __grid_constant__ Arguments a)
#define DEVICE __device__ __forceinline__

template <class T>
DEVICE T* shared_memory() {
    extern __shared__ __align__(128) char bytes[];
    return reinterpret_cast<T*>(bytes);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(~0u, value, lanes); }

// Starts a copy of 16 bytes into shared memory; if not `wanted`, of zeros, and `from` is not read.
DEVICE void cp_async(void* to, const void* from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)),
                   "r"(wanted ? 16 : 0)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all but the latest PENDING groups of this thread's own copies.
template <int PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8×8 matrices. Lane 8m + r gives the address of row r of matrix m.
DEVICE void ldmatrix_x4(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void ldmatrix_x4_trans(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// acc (16×8, f32) += a (16×16, bf16) · b (16×8, bf16), across a warp.
DEVICE void mma_m16n8k16(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Goes between MMAs and the reading of their accumulators. Only the emulator has anything to wait for.
DEVICE void mma_wait() {}

DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float round_to_f16(float value) {
    float rounded;
    asm("{ .reg .f16 h; cvt.rn.f16.f32 h, %1; cvt.f32.f16 %0, h; }" : "=f"(rounded) : "f"(value));
    return rounded;
}

DEVICE float widen_f16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}
