// Reductions over a whole block, in a fixed order. Every thread must call them.
#pragma once

#include "common.cuh"

// `identity` stands in for the warps that a smaller block lacks. Every thread gets the same bits.
template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T x, T identity, Combine combine) {
    __shared__ T of_warps[WARP];
    const unsigned lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    if (warps == 1) return x;
    __syncthreads();
    if (lane == 0) of_warps[threadIdx.x / WARP] = x;
    __syncthreads();
    x = lane < warps ? of_warps[lane] : identity;
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

template <typename T>
__device__ __forceinline__ T block_sum(T x) {
    return block_reduce(x, T(0), [](T a, T b) { return a + b; });
}

// Passes over NaNs.
__device__ __forceinline__ float block_max(float x) {
    return block_reduce(x, minus_infinity(), [](float a, float b) { return fmaxf(a, b); });
}

__device__ __forceinline__ unsigned long long block_max(unsigned long long key) {
    return block_reduce(key, 0ull, [](unsigned long long a, unsigned long long b) { return a > b ? a : b; });
}

// The sum of `term(x)` over a row.
template <typename Term>
__device__ __forceinline__ float block_row_sum(const float* row, unsigned width, Term term) {
    float sum = 0.0f;
    for (unsigned column = threadIdx.x; column < width; column += blockDim.x) sum += term(row[column]);
    return block_sum(sum);
}

__device__ __forceinline__ float block_row_max(const float* row, unsigned width) {
    float highest = minus_infinity();
    for (unsigned column = threadIdx.x; column < width; column += blockDim.x) highest = fmaxf(highest, row[column]);
    return block_max(highest);
}

// The columns that a warp covers with a piece a lane, and so also the threads of a block that sums columns.
constexpr unsigned SPAN = WARP * PIECE;
constexpr unsigned SUMMING_WARPS = SPAN / WARP;

// Each warp holds sums for the same SPAN columns. Thread t gets the total of column t.
__device__ __forceinline__ float block_column_sum(const float (&sums)[PIECE]) {
    __shared__ Piece<float> of_warps[SUMMING_WARPS][WARP];
    __syncthreads();
    FOR_PIECE(i) of_warps[threadIdx.x / WARP][threadIdx.x % WARP].elements[i] = sums[i];
    __syncthreads();
    float total = 0.0f;
    for (unsigned warp = 0; warp < SUMMING_WARPS; warp++) total += of_warps[warp][threadIdx.x / PIECE].elements[threadIdx.x % PIECE];
    return total;
}

// Leaves the block's totals of the columns of `span` in its row of `band_sums`.
__device__ __forceinline__ void store_column_sums(const float (&sums)[PIECE], unsigned span, float* band_sums, unsigned width) {
    const float sum = block_column_sum(sums);
    const unsigned column = span * SPAN + threadIdx.x;
    if (column < width) row_of(band_sums, blockIdx.x, width)[column] = sum;
}

// A block takes `band` rows and SPAN columns, and leaves their sums in its row of `band_sums`.
// `produce(values, row, column)` fills a piece of each row before `end`.
template <typename Produce>
__device__ __forceinline__ void sum_band(unsigned end, unsigned width, unsigned band, float* band_sums, Produce produce) {
    end = min(end, (blockIdx.x + 1) * band);
    float sums[PIECE] = {};
#pragma unroll 2
    for (unsigned row = blockIdx.x * band + own_warp(); row < end; row += SUMMING_WARPS) {
        float values[PIECE] = {};
        produce(values, row, blockIdx.y * SPAN + own_lane() * PIECE);
        FOR_PIECE(i) sums[i] += values[i];
    }
    store_column_sums(sums, blockIdx.y, band_sums, width);
}
