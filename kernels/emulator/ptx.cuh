// Stands in for cuda/ptx.cuh and for CUDA's built-in names, when kernels are compiled for the CPU.
#pragma once

#include <cmath>
#include <cstring>

#include "emulator.h"

using u32 = unsigned;
using i64 = long long;

#define DEVICE inline
#define KERNEL(name, Arguments, threads)                                                    \
    static void name(const Arguments&);                                                     \
    static const auto name##_entry =                                                        \
        kernels()[#name] = {[](const void* a) { name(*static_cast<const Arguments*>(a)); }, \
                            sizeof(Arguments), threads};                                    \
    static void name(const Arguments& a)

extern Extent threadIdx, blockIdx, gridDim;
extern char* shared_bytes;

template <class T>
T* shared_memory() {
    return reinterpret_cast<T*>(shared_bytes);
}

void __syncthreads();
void __syncwarp();
float shuffle_xor(float value, int lanes);
void cp_async(void* to, const void* from, bool wanted);
void cp_async_commit();
void finish_copies(size_t pending);
void ldmatrix_x4(u32 (&to)[4], const void* row);
void ldmatrix_x4_trans(u32 (&to)[4], const void* row);
void mma_m16n8k16(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1);
inline void mma_wait() { __syncwarp(); }

template <int PENDING>
void cp_async_wait() {
    finish_copies(PENDING);
}

// Threads take turns, so nothing comes between the read and the write.
template <class T>
void atomicAdd(T* sum, T value) {
    *sum += value;
}

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fdividef(float x, float y) { return x / y; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int __clz(u32 x) { return __builtin_clz(x); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float round_to_f16(float value) { return _Float16(value); }
inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 pack_bf16(float low, float high) {
    const auto nearest_even = [](float value) {
        const u32 bits = __builtin_bit_cast(u32, value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return nearest_even(low) | nearest_even(high) << 16;
}
