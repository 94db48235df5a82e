// See `lockstep_graph::ops::SampleCandidate`.
#include "block.cuh"

// The highest threshold in [0, 1] whose `total` reaches `goal`, a bit at a time. Such floats order as their bits do.
template <typename Total>
__device__ __forceinline__ float highest_reaching(float goal, Total total) {
    unsigned bits = 0;
    for (unsigned bit = 1u << 29; bit != 0; bit >>= 1)
        if (total(__uint_as_float(bits | bit)) >= goal) bits |= bit;
    return __uint_as_float(bits);
}

// A block for each row.
extern "C" __global__ void __launch_bounds__(1024) sample_candidate(
    const float* all_logits, const unsigned* live, unsigned rows, unsigned vocabulary, unsigned stride,
    const float* banned_logits, const unsigned* positions, const unsigned* slots, const unsigned long long* keys,
    float temperature, unsigned top_k, float top_p, unsigned filler_id, unsigned* ids, float* log_probabilities) {
    const unsigned row = blockIdx.x;
    if (row >= live_rows(live, rows)) return;
    const float* logits = row_of(all_logits, row, stride);
    const float highest = block_row_max(logits, vocabulary);
    const auto weight_of = [&](float logit) { return __expf((logit - highest) / temperature); };
    const auto count = [&](float least) {
        return block_row_sum(logits, vocabulary, [&](float x) { return weight_of(x) >= least ? 1.0f : 0.0f; });
    };
    const auto mass = [&](float least) {
        return block_row_sum(logits, vocabulary, [&](float x) { return weight_of(x) >= least ? weight_of(x) : 0.0f; });
    };
    float least = top_k > 0 ? highest_reaching(top_k, count) : 0.0f;
    if (top_p < 1.0f) least = highest_reaching(top_p * mass(least), mass);

    // An offer orders by its ratio and then by lower id.
    const unsigned long long key = mix(mix(keys[slots[row]]) ^ positions[row]);
    unsigned long long offer = 0;
    for (unsigned id = threadIdx.x; id < vocabulary; id += blockDim.x) {
        const float weight = weight_of(logits[id]);
        if (!(weight >= least && weight > 0.0f)) continue;
        const float uniform = (float(unsigned(mix(key ^ id) >> 32)) + 0.5f) / 4294967296.0f;
        offer = max(offer, (unsigned long long)__float_as_uint(weight / -log1pf(-uniform)) << 32 | ~id);
    }
    offer = block_max(offer);
    const unsigned drawn = offer == 0 ? 0 : ~(unsigned)offer;

    const float banned = banned_logits[row], shift = fmaxf(highest, banned);
    const float partition = block_row_sum(logits, vocabulary, [&](float x) { return __expf(x - shift); }) + __expf(banned - shift);
    if (threadIdx.x != 0) return;
    ids[2 * row] = drawn, log_probabilities[2 * row] = logits[drawn] - (shift + logf(partition));
    ids[2 * row + 1] = filler_id, log_probabilities[2 * row + 1] = minus_infinity();
}
