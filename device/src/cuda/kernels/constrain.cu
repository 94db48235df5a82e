// See `lockstep_graph::ops::ConstrainLogits`.
#include "common.cuh"

constexpr unsigned NO_ID = 0xffffffff;

// A block for each row. Its first thread bans ids one by one, and all its threads force one.
extern "C" __global__ void __launch_bounds__(256) constrain_logits(
    float* all_logits, const unsigned* live, unsigned rows, unsigned vocabulary, unsigned stride,
    const unsigned* positions, const unsigned* slots, const unsigned* history, unsigned max_length,
    const unsigned* limits, unsigned beam_size, unsigned banned_id, unsigned eos_id, unsigned min_length,
    unsigned ngram_size, unsigned start_id, const unsigned* forced_first, unsigned forces_eos,
    float* banned_logits) {
    const unsigned row = blockIdx.x;
    if (row >= live_rows(live, rows)) return;
    float* logits = row_of(all_logits, row, stride);
    const unsigned position = positions[row], slot = slots[row];
    const bool is_last = position + 1 == limits[slot / beam_size];
    const unsigned forced = forces_eos && is_last ? eos_id : forced_first && position == 0 ? forced_first[slot / beam_size] : NO_ID;
    if (forced != NO_ID) {
        for (unsigned id = threadIdx.x; id < vocabulary; id += blockDim.x) logits[id] = id == forced ? 0.0f : minus_infinity();
        if (threadIdx.x == 0) banned_logits[row] = minus_infinity();
        return;
    }
    if (threadIdx.x != 0) return;

    float banned = minus_infinity();
    const auto ban = [&](unsigned id) {
        const float logit = logits[id];
        if (logit == minus_infinity()) return;
        banned = fmaxf(banned, logit) + logf(1.0f + expf(-fabsf(banned - logit)));
        logits[id] = minus_infinity();
    };
    const auto id_at = [&](unsigned place) { return place == 0 ? start_id : row_of(history, slot, max_length)[place - 1]; };
    const unsigned before = ngram_size - 1;
    for (unsigned start = 0; ngram_size > 0 && start + before <= position; start++) {
        unsigned same = 0;
        while (same < before && id_at(start + same) == id_at(position + 1 - before + same)) same++;
        if (same == before) ban(id_at(start + before));
    }
    if (banned_id != NO_ID) ban(banned_id);
    if (position < min_length) ban(eos_id);
    banned_logits[row] = banned;
}
