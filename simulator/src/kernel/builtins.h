// CUDA's built-in names, for g++. __global__, __launch_bounds__ and __shared__ are rewritten in nvrtc/rewrite.cpp.
#pragma once

#include "interface.h"

#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))

#define threadIdx (simulator::simulator_thread_index())
#define blockIdx (simulator::simulator_block_index())
#define blockDim (simulator::simulator_block_size())
#define gridDim (simulator::simulator_grid_size())

typedef decltype(sizeof 0) size_t;
constexpr int warpSize = 32;

#define SIMULATOR_VECTORS(name, T)                                      \
    struct __align__(8) name##2 { T x, y; };                            \
    struct __align__(16) name##4 { T x, y, z, w; };                     \
    __forceinline__ name##2 make_##name##2(T x, T y) { return {x, y}; } \
    __forceinline__ name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMULATOR_VECTORS(int, int)
SIMULATOR_VECTORS(uint, unsigned)
SIMULATOR_VECTORS(float, float)

#define SIMULATOR_SITE simulator::Site site = simulator::Site::here()

__forceinline__ void __syncthreads(SIMULATOR_SITE) { simulator::simulator_sync_block(false, site); }
__forceinline__ int __syncthreads_or(int predicate, SIMULATOR_SITE) {
    return simulator::simulator_sync_block(predicate, site) != 0;
}
__forceinline__ int __syncthreads_count(int predicate, SIMULATOR_SITE) {
    return simulator::simulator_sync_block(predicate, site);
}
__forceinline__ void __syncwarp(unsigned mask = 0xffffffff, SIMULATOR_SITE) {
    simulator::simulator_sync_warp(mask, site);
}
__forceinline__ unsigned __ballot_sync(unsigned mask, int predicate, SIMULATOR_SITE) {
    return simulator::simulator_ballot(mask, predicate, site);
}
__forceinline__ int __any_sync(unsigned mask, int predicate, SIMULATOR_SITE) {
    return __ballot_sync(mask, predicate, site) != 0;
}
__forceinline__ int __all_sync(unsigned mask, int predicate, SIMULATOR_SITE) {
    return __ballot_sync(mask, predicate, site) == mask;
}

#define SIMULATOR_SHUFFLE(name, mode, T, Bits)                                                          \
    __forceinline__ T name(unsigned mask, T value, unsigned operand, int width = 32, SIMULATOR_SITE) {  \
        const Bits bits = simulator::simulator_shuffle(mask, __builtin_bit_cast(Bits, value),           \
                                                       simulator::Shuffle::mode, operand, width, site); \
        return __builtin_bit_cast(T, bits);                                                             \
    }
#define SIMULATOR_SHUFFLES(T, Bits)                    \
    SIMULATOR_SHUFFLE(__shfl_sync, index, T, Bits)     \
    SIMULATOR_SHUFFLE(__shfl_up_sync, up, T, Bits)     \
    SIMULATOR_SHUFFLE(__shfl_down_sync, down, T, Bits) \
    SIMULATOR_SHUFFLE(__shfl_xor_sync, butterfly, T, Bits)
SIMULATOR_SHUFFLES(int, unsigned)
SIMULATOR_SHUFFLES(unsigned, unsigned)
SIMULATOR_SHUFFLES(float, unsigned)
SIMULATOR_SHUFFLES(long, unsigned long)
SIMULATOR_SHUFFLES(unsigned long, unsigned long)
SIMULATOR_SHUFFLES(long long, unsigned long)
SIMULATOR_SHUFFLES(unsigned long long, unsigned long)
SIMULATOR_SHUFFLES(double, unsigned long)

__forceinline__ int __popc(unsigned x) { return __builtin_popcount(x); }
__forceinline__ int __ffs(int x) { return __builtin_ffs(x); }
__forceinline__ int __clz(int x) { return x ? __builtin_clz(x) : 32; }
__forceinline__ unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
__forceinline__ int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
__forceinline__ float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
__forceinline__ float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// Kernels are compiled without contraction, so these need nothing to keep them apart.
__forceinline__ float __fadd_rn(float x, float y) { return x + y; }
__forceinline__ float __fsub_rn(float x, float y) { return x - y; }
__forceinline__ float __fmul_rn(float x, float y) { return x * y; }
__forceinline__ float __fdiv_rn(float x, float y) { return x / y; }

#define SIMULATOR_UNARY(name)                                                 \
    __forceinline__ float name##f(float x) { return __builtin_##name##f(x); } \
    __forceinline__ float name(float x) { return __builtin_##name##f(x); }    \
    __forceinline__ double name(double x) { return __builtin_##name(x); }
SIMULATOR_UNARY(exp)
SIMULATOR_UNARY(exp2)
SIMULATOR_UNARY(log)
SIMULATOR_UNARY(log1p)
SIMULATOR_UNARY(log2)
SIMULATOR_UNARY(sqrt)
SIMULATOR_UNARY(fabs)
SIMULATOR_UNARY(floor)
SIMULATOR_UNARY(ceil)
SIMULATOR_UNARY(rint)
SIMULATOR_UNARY(round)
SIMULATOR_UNARY(sin)
SIMULATOR_UNARY(cos)
SIMULATOR_UNARY(tanh)
SIMULATOR_UNARY(erfc)

__forceinline__ float __expf(float x) { return expf(x); }
__forceinline__ float __logf(float x) { return logf(x); }
__forceinline__ float rsqrtf(float x) { return 1.0f / sqrtf(x); }
__forceinline__ double rsqrt(double x) { return 1.0 / sqrt(x); }
__forceinline__ float powf(float x, float y) { return __builtin_powf(x, y); }
__forceinline__ float pow(float x, float y) { return __builtin_powf(x, y); }
__forceinline__ double pow(double x, double y) { return __builtin_pow(x, y); }
__forceinline__ float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }

// As on a GPU, a NaN loses to a number.
#define SIMULATOR_FLOATING(T, largest, smallest)                             \
    __forceinline__ T largest(T x, T y) { return x > y || y != y ? x : y; }  \
    __forceinline__ T smallest(T x, T y) { return x < y || y != y ? x : y; } \
    __forceinline__ T max(T x, T y) { return largest(x, y); }                \
    __forceinline__ T min(T x, T y) { return smallest(x, y); }               \
    __forceinline__ bool isfinite(T x) { return __builtin_isfinite(x); }     \
    __forceinline__ bool isinf(T x) { return __builtin_isinf(x); }           \
    __forceinline__ bool isnan(T x) { return x != x; }
SIMULATOR_FLOATING(float, fmaxf, fminf)
SIMULATOR_FLOATING(double, fmax, fmin)

#define SIMULATOR_EXTREMES(Result, X, Y)                                           \
    __forceinline__ Result max(X x, Y y) { return (Result)x > (Result)y ? x : y; } \
    __forceinline__ Result min(X x, Y y) { return (Result)x < (Result)y ? x : y; }
#define SIMULATOR_INTEGER(T)                      \
    SIMULATOR_EXTREMES(T, T, T)                   \
    SIMULATOR_EXTREMES(unsigned T, unsigned T, T) \
    SIMULATOR_EXTREMES(unsigned T, T, unsigned T) \
    SIMULATOR_EXTREMES(unsigned T, unsigned T, unsigned T)
SIMULATOR_INTEGER(int)
SIMULATOR_INTEGER(long)
SIMULATOR_INTEGER(long long)
