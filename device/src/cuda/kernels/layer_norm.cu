// Both kernels zero the dead rows.
#include "epilogue.cuh"
#include "layer_norm.cuh"

__device__ __forceinline__ void store_zeros(Activation* matrix, unsigned row, unsigned width) {
    const float zeros[PIECE] = {};
    if (matrix) FOR_SPANS(s) store(zeros, row_of(matrix, row, width), column_of(s), width);
}

// Given `finished`, it first does as `pointwise` from `input` into that, which may be the same matrix.
// Left to choose, the compiler would spill registers to fit more blocks on a multiprocessor.
extern "C" __global__ void __launch_bounds__(256, 2) layer_norm(
    const Activation* input, const Activation* input_bias, EPILOGUE_PARAMETERS, Activation* finished,
    const unsigned* live, unsigned rows, unsigned width, NORM_PARAMETERS) {
    width = known(width);
    const unsigned row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= rows) return;
    if (row >= live_rows(live, rows)) {
        store_zeros(finished, row, width);
        return store_zeros(normed, row, width);
    }

    Row x;
    if (finished) {
        // No store comes between the loads, since it would hold the later ones back.
        FOR_SPANS(s) EPILOGUE.finish(x[s], input, input_bias, row, column_of(s), width);
        FOR_SPANS(s) {
            store(x[s], row_of(finished, row, width), column_of(s), width);
            round_to_activation(x[s]);
        }
    } else {
        FOR_SPANS(s) load(x[s], row_of(input, row, width), column_of(s), width);
    }
    NORM.apply(x, row, width, true);
}

__device__ __forceinline__ void store_band_sums(const Row& sums, float* band_sums, unsigned width) {
    if (!band_sums) return;
    FOR_SPANS(s) store_column_sums(sums[s], s, band_sums, width);
}

// With n = (x - mean) * r and g = dy * scale: dx = r * (g - mean(g) - n * mean(g * n)).
// A block takes `band` rows, and leaves their sums of dy * n and of dy in its row of `of_scale` and `of_bias`.
// Given `dropped`, it also stores dx under a second dropout there. `of_result` gets the sums of whichever came last.
extern "C" __global__ void __launch_bounds__(SPAN, 1) layer_norm_gradient(
    const Activation* __restrict__ input, const float* __restrict__ scale, const float2* __restrict__ statistics,
    const Activation* __restrict__ output_gradient, const unsigned* live, unsigned rows, unsigned width, unsigned band,
    EPILOGUE_PARAMETERS, Activation* __restrict__ input_gradient, const unsigned long long* second_keys,
    unsigned long long second_site, unsigned second_threshold, float second_survivor, Activation* __restrict__ dropped,
    float* of_scale, float* of_bias, float* of_result) {
    width = known(width);
    const Dropout second_dropout{second_keys, second_site, second_threshold, second_survivor};
    Row scale_sums = {}, bias_sums = {}, result_sums = {};
    const unsigned end = min(rows, (blockIdx.x + 1) * band);
    for (unsigned row = blockIdx.x * band + own_warp(); row < end; row += SUMMING_WARPS) {
        if (row >= live_rows(live, rows)) {
            store_zeros(input_gradient, row, width);
            store_zeros(dropped, row, width);
            continue;
        }
        const float mean = statistics[row].x, reciprocal = statistics[row].y;
        Row n, g;
        float sum_g = 0.0f, sum_gn = 0.0f;
        FOR_SPANS(s) {
            float scales[PIECE];
            load(n[s], row_of(input, row, width), column_of(s), width);
            load(g[s], row_of(output_gradient, row, width), column_of(s), width);
            load(scales, scale, column_of(s), width);
            FOR_PIECE(i) {
                n[s][i] = (n[s][i] - mean) * reciprocal;
                scale_sums[s][i] += g[s][i] * n[s][i];
                bias_sums[s][i] += g[s][i];
                g[s][i] *= scales[i];
                sum_g += g[s][i];
                sum_gn += g[s][i] * n[s][i];
            }
        }
        const float mean_g = CENTRED ? warp_sum(sum_g) / width : 0.0f, mean_gn = warp_sum(sum_gn) / width;
        const Mask mask = second_dropout.of_row(row);
        FOR_SPANS(s) {
            FOR_PIECE(i) g[s][i] = reciprocal * (g[s][i] - mean_g - n[s][i] * mean_gn);
            EPILOGUE.apply(g[s], row, column_of(s), width);
            store(g[s], row_of(input_gradient, row, width), column_of(s), width);
            round_to_activation(g[s]);
            if (dropped) {
                FOR_PIECE(i) g[s][i] *= mask.factor(column_of(s) + i);
                store(g[s], row_of(dropped, row, width), column_of(s), width);
                round_to_activation(g[s]);
            }
            FOR_PIECE(i) result_sums[s][i] += g[s][i];
        }
    }
    store_band_sums(scale_sums, of_scale, width);
    store_band_sums(bias_sums, of_bias, width);
    store_band_sums(result_sums, of_result, width);
}
