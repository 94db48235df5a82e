// Beam search; `lockstep_graph::ops::search` says what slots and rows are.
#include "block.cuh"

// Orders by logit and then by lower id. 0 is below every key, and ~0 above: a NaN's bits could be either, so it
// counts as infinity.
__device__ __forceinline__ unsigned long long sort_key(float logit, unsigned id) {
    const unsigned bits = __float_as_uint(logit != logit ? -minus_infinity() : logit == 0.0f ? 0.0f : logit);
    return (unsigned long long)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~id;
}

// The highest keys that a thread has seen, highest first. Every index is a constant, so they stay in registers.
struct Shortlist {
    static constexpr unsigned LENGTH = 4;
    unsigned long long keys[LENGTH] = {};
    bool has_overflowed = false;

    __device__ __forceinline__ void consider(unsigned long long key) {
        has_overflowed |= keys[LENGTH - 1] != 0;
        if (key <= keys[LENGTH - 1]) return;
#pragma unroll
        for (unsigned place = 0; place < LENGTH; place++) {
            const unsigned long long lower = min(key, keys[place]);
            keys[place] = max(key, keys[place]), key = lower;
        }
    }

    __device__ __forceinline__ void drop_first() {
#pragma unroll
        for (unsigned place = 1; place < LENGTH; place++) keys[place - 1] = keys[place];
        keys[LENGTH - 1] = 0;
    }
};

// A number that at least `count` of the threads' own reach: the `count`-th highest of the warps' maxima.
__device__ __forceinline__ float block_threshold(float own, unsigned count) {
    __shared__ float of_warps[WARP];
    own = warp_max(own);
    if (own_lane() == 0) of_warps[own_warp()] = own;
    __syncthreads();
    const unsigned warps = blockDim.x / WARP;
    const float candidate = own_lane() < warps ? of_warps[own_lane()] : minus_infinity();
    unsigned reaching = 0;
    for (unsigned warp = 0; warp < warps; warp++) reaching += of_warps[warp] >= candidate;
    return warp_max(reaching >= count ? candidate : minus_infinity());
}

// A block for each row. One pass over the logits gives each thread its maximum and its share of the softmax's sum.
// The maxima give a threshold, and only the few threads that reach it make a shortlist. Such a thread looks again if
// all of its list is taken, which is rare because neighbouring ids go to different threads.
extern "C" __global__ void __launch_bounds__(1024) top_candidates(
    const float* all_logits, const unsigned* live, unsigned rows, unsigned vocabulary, unsigned stride,
    const float* banned_logits, const unsigned* positions, unsigned excluded_id, unsigned eos_id, unsigned min_length,
    unsigned count, unsigned* ids, float* log_probabilities) {
    const unsigned row = blockIdx.x;
    if (row >= live_rows(live, rows)) return;
    const float* logits = row_of(all_logits, row, stride);

    const bool too_early = positions[row] < min_length;
    const auto key_of = [&](float logit, unsigned id) {
        const bool excluded = id >= vocabulary || id == excluded_id || (id == eos_id && too_early);
        return excluded ? 0 : sort_key(logit, id);
    };

    const auto load_piece = [&](float (&x)[PIECE], unsigned first) {
        FOR_PIECE(i) x[i] = first + i * blockDim.x < vocabulary ? logits[first + i * blockDim.x] : minus_infinity();
    };

    // The sum of exp(logit - own_highest). That starts finite, so that logits of minus infinity add 0 and not NaN.
    float own_highest = LOWEST_FLOAT, own_sum = 0.0f;
    for (unsigned first = threadIdx.x; first < vocabulary; first += PIECE * blockDim.x) {
        float x[PIECE], raised = own_highest;
        load_piece(x, first);
        FOR_PIECE(i) raised = fmaxf(raised, x[i]);
        own_sum *= __expf(own_highest - raised), own_highest = raised;
        FOR_PIECE(i) own_sum += __expf(x[i] - raised);
    }
    const float banned_logit = banned_logits ? banned_logits[row] : minus_infinity();
    const float highest = fmaxf(block_max(own_highest), banned_logit);
    const float log_partition = logf(block_sum(own_sum * __expf(own_highest - highest)) + __expf(banned_logit - highest));

    // Two of the maxima may be excluded ids.
    const float threshold = block_threshold(own_highest == LOWEST_FLOAT ? minus_infinity() : own_highest, count + 2);
    Shortlist best;
    const auto fill_shortlist = [&](unsigned long long below) {
        for (unsigned first = threadIdx.x; first < vocabulary; first += PIECE * blockDim.x) {
            float x[PIECE];
            load_piece(x, first);
            FOR_PIECE(i) if (!(x[i] < threshold)) {
                const unsigned long long key = key_of(x[i], first + i * blockDim.x);
                if (key < below) best.consider(key);
            }
        }
    };
    if (own_highest >= threshold) fill_shortlist(~0ull);

    for (unsigned place = 0; place < count; place++) {
        const unsigned long long offer = best.keys[0];
        if (block_max(offer) != offer) continue;
        const unsigned taken = ~(unsigned)offer;
        row_of(ids, row, count)[place] = taken;
        row_of(log_probabilities, row, count)[place] = logits[taken] - highest - log_partition;
        best.drop_first();
        if (best.keys[0] == 0 && best.has_overflowed) best.has_overflowed = false, fill_shortlist(offer);
    }
}

// See `lockstep_graph::ops::Stopping`.
enum Stopping { PROVEN, AT_ONCE, AT_PRESENT_LENGTH, AT_LIMIT };

__device__ __forceinline__ float penalty(unsigned stopping, unsigned length, float alpha) {
    return powf(stopping == PROVEN ? (5.0f + length) / 6.0f : float(length), alpha);
}

// See `lockstep_graph::ops::BeamOptions`.
struct BeamOptions {
    unsigned beam_size, n_best, stopping;
    float alpha;
};

// `parent` and `place` count from the sentence's first slot.
struct Extension {
    unsigned parent, id, place;
    float log_probability;
};

// A warp for each sentence. Its first lane chooses, and then each lane moves the ids at its own positions.
extern "C" __global__ void __launch_bounds__(WARP) advance_beams(
    const unsigned* candidate_ids, const float* candidate_scores, const unsigned* limits, const unsigned* live,
    unsigned sentences, unsigned slots_each, unsigned max_length, unsigned eos_id, const BeamOptions* options,
    const unsigned* positions, const unsigned* cache_shape, uint2* spans, unsigned* lineage,
    unsigned* alive_ids, unsigned* alive_lengths, float* alive_scores, unsigned* finished_ids, unsigned* finished_lengths,
    float* finished_scores, unsigned* failed) {
    __shared__ Extension survivors[MAX_BEAM_SIZE], endings[MAX_BEAM_SIZE];
    __shared__ unsigned taken[MAX_BEAM_SIZE], ending_count, columns[MAX_BEAM_SIZE][WARP];
    const unsigned sentence = blockIdx.x, lane = threadIdx.x, first_slot = sentence * slots_each, per_row = 2 * slots_each;
    if (sentence >= live_rows(live, sentences) || spans[sentence].y == 0) return;
    const unsigned beam_size = options[sentence].beam_size;
    const unsigned first_row = spans[sentence].x, rows = spans[sentence].y, length = positions[first_row];
    candidate_ids += first_row * per_row, candidate_scores += first_row * per_row;
    alive_lengths += first_slot, alive_scores += first_slot, finished_lengths += first_slot, finished_scores += first_slot;

    bool not_a_number = false;
    for (unsigned row = lane; row < rows; row += WARP) not_a_number |= isnan(candidate_scores[row * per_row]);
    if (__syncthreads_or(not_a_number)) {
        if (lane == 0) failed[sentence] = NOT_A_NUMBER, spans[sentence].y = 0;
        return;
    }

    if (lane == 0) {
        const unsigned limit = limits[sentence], n_best = options[sentence].n_best, stopping = options[sentence].stopping;
        const float alpha = options[sentence].alpha;
        unsigned survivor_count = 0;
        ending_count = 0;
        for (unsigned row = 0; row < rows; row++) taken[row] = 0;
        // Each row's candidates are in order, so the best overall come from a merge.
        for (unsigned pick = 0; pick < 2 * beam_size; pick++) {
            Extension best = {};
            for (unsigned row = 0; row < rows; row++) {
                const unsigned candidate = row * per_row + taken[row];
                const float score = alive_scores[row] + candidate_scores[candidate];
                if (row == 0 || score > best.log_probability) best = Extension{row, candidate_ids[candidate], 0, score};
            }
            taken[best.parent]++;
            const bool is_eos = best.id == eos_id;
            if (!is_eos && survivor_count < beam_size) survivors[survivor_count++] = best;
            const bool ends = stopping == PROVEN ? is_eos : pick < beam_size && (is_eos || length + 1 >= limit);
            // Banned ids fill the candidates where too few are allowed.
            if (!ends || best.log_probability == minus_infinity()) continue;
            // Into the finished list, after any equal score.
            const float score = best.log_probability / penalty(stopping, length + 1, alpha);
            while (best.place < beam_size && finished_lengths[best.place] != 0 && !(score > finished_scores[best.place])) best.place++;
            if (best.place == beam_size) continue;
            for (unsigned slot = beam_size - 1; slot > best.place; slot--)
                finished_lengths[slot] = finished_lengths[slot - 1], finished_scores[slot] = finished_scores[slot - 1];
            finished_lengths[best.place] = length + 1, finished_scores[best.place] = score;
            endings[ending_count++] = best;
        }

        bool settled = false;
        const unsigned horizon = stopping == AT_PRESENT_LENGTH ? length + 1 : limit;
        const float best_possible = survivors[0].log_probability / penalty(stopping, horizon, alpha);
        for (unsigned slot = 0; slot < beam_size; slot++) {
            alive_lengths[slot] = length + 1, alive_scores[slot] = survivors[slot].log_probability;
            if (slot < n_best && finished_lengths[slot] != 0) settled = finished_scores[slot] > best_possible;
        }
        if (stopping != PROVEN)
            settled = finished_lengths[beam_size - 1] != 0 && (stopping == AT_ONCE || best_possible <= finished_scores[beam_size - 1]);
        const bool is_done = settled || length + 1 >= limit;
        const bool is_full = !is_done && length + 1 >= cache_shape[0];
        failed[sentence] = is_full ? CACHE_FULL : 0;
        spans[sentence].y = is_done || is_full ? 0 : beam_size;
    }
    __syncthreads();

    for (unsigned position = lane; position <= length; position += WARP) {
        const auto at = [&](unsigned* table, unsigned slot) -> unsigned& {
            return row_of(table, first_slot + slot, max_length)[position];
        };
        const bool is_new = position == length;
        for (unsigned i = 0; i < ending_count; i++) {
            for (unsigned slot = beam_size - 1; slot > endings[i].place; slot--) at(finished_ids, slot) = at(finished_ids, slot - 1);
            at(finished_ids, endings[i].place) = is_new ? endings[i].id : at(alive_ids, endings[i].parent);
        }
        for (unsigned slot = 0; slot < beam_size; slot++)
            columns[slot][lane] = is_new ? survivors[slot].id : at(alive_ids, survivors[slot].parent);
        for (unsigned slot = 0; slot < beam_size; slot++) at(alive_ids, slot) = columns[slot][lane];
        for (unsigned slot = 0; slot < beam_size; slot++)
            columns[slot][lane] = is_new ? first_slot + survivors[slot].parent : at(lineage, survivors[slot].parent);
        for (unsigned slot = 0; slot < beam_size; slot++) at(lineage, slot) = columns[slot][lane];
    }
}

// One block gives the sentences that go on their rows for the next step.
extern "C" __global__ void __launch_bounds__(1024) pack_beam_rows(
    const unsigned* __restrict__ alive_ids, const unsigned* __restrict__ alive_lengths, const unsigned* live,
    unsigned capacity, unsigned slots_each, unsigned max_length, uint2* __restrict__ spans, unsigned* __restrict__ ids,
    unsigned* __restrict__ positions, unsigned* __restrict__ slots, unsigned* count) {
    __shared__ unsigned of_warps[WARP];
    const unsigned sentences = live_rows(live, capacity), lane = own_lane();
    unsigned packed = 0;
    for (unsigned first = 0; first < sentences; first += blockDim.x) {
        const unsigned sentence = first + threadIdx.x;
        const unsigned rows = sentence < sentences ? spans[sentence].y : 0;
        // A prefix sum over the warp. Each round joins pairs of groups of lanes.
        unsigned before = 0, total = rows;
        for (unsigned distance = 1; distance < WARP; distance *= 2) {
            const unsigned other = __shfl_xor_sync(ALL_LANES, total, distance);
            before += lane & distance ? other : 0, total += other;
        }
        if (lane == 0) of_warps[own_warp()] = total;
        __syncthreads();
        const unsigned of_warp = lane < blockDim.x / WARP ? of_warps[lane] : 0;
        const unsigned first_row = packed + warp_sum(lane < own_warp() ? of_warp : 0) + before;
        if (sentence < sentences) spans[sentence].x = first_row;
        for (unsigned beam = 0; beam < rows; beam++) {
            const unsigned row = first_row + beam, slot = sentence * slots_each + beam, length = alive_lengths[slot];
            ids[row] = row_of(alive_ids, slot, max_length)[length - 1], positions[row] = length, slots[row] = slot;
        }
        packed += warp_sum(of_warp);
        __syncthreads();
    }
    if (threadIdx.x == 0) *count = packed;
}
