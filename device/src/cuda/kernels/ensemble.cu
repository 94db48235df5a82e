// See `lockstep_graph::ops::MixLogits` and `ScoreLogits`. Each kernel has a block for each row.
#include "block.cuh"

__device__ __forceinline__ float log_partition(const float* logits, unsigned vocabulary) {
    const float highest = block_row_max(logits, vocabulary);
    return highest + logf(block_row_sum(logits, vocabulary, [&](float x) { return __expf(x - highest); }));
}

extern "C" __global__ void __launch_bounds__(1024) mix_logits(
    const float* all_logits, const unsigned* live, unsigned rows, unsigned vocabulary, unsigned stride, float members,
    float* mixtures) {
    const unsigned row = blockIdx.x;
    if (row >= live_rows(live, rows)) return;
    const float* logits = row_of(all_logits, row, stride);
    float* mixture = row_of(mixtures, row, stride);
    const float of_mixture = log_partition(mixture, vocabulary);
    const float shift = of_mixture - log_partition(logits, vocabulary);
    for (unsigned id = threadIdx.x; id < vocabulary; id += blockDim.x) {
        const float lead = logits[id] - mixture[id] + shift;
        // The larger term is taken out of the logarithm, so that no exponential overflows.
        const float smaller = __expf(-fabsf(lead));
        const float sum = lead > 0.0f ? members * smaller + 1.0f : members + smaller;
        mixture[id] += fmaxf(lead, 0.0f) + logf(sum / (members + 1.0f));
    }
}

extern "C" __global__ void __launch_bounds__(1024) score_logits(
    const float* all_logits, const unsigned* live, unsigned rows, unsigned vocabulary, unsigned stride,
    const unsigned* labels, float on_true_id, float on_other_ids, float entropy, float* all_scores) {
    const unsigned row = blockIdx.x;
    if (row >= live_rows(live, rows)) return;
    const float* logits = row_of(all_logits, row, stride);
    const unsigned label = labels[row];
    const float shift = log_partition(logits, vocabulary), own = logits[label], log_probability = own - shift;
    const float of_others = block_row_sum(logits, vocabulary, [&](float x) { return x - shift; }) - log_probability;
    unsigned ahead = 0;
    for (unsigned id = threadIdx.x; id < vocabulary; id += blockDim.x) ahead += id < label ? logits[id] >= own : logits[id] > own;
    ahead = block_sum(ahead);
    if (threadIdx.x != 0) return;
    float* scores = row_of(all_scores, row, 4);
    scores[0] = -(on_true_id * log_probability + on_other_ids * of_others) - entropy;
    scores[1] = log_probability;
    scores[2] = ahead < 1 && !isnan(log_probability);
    scores[3] = ahead < 5 && !isnan(log_probability);
}
