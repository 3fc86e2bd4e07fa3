// Attention for one query, as in decoding. The head's dimension lies across the vector lanes, and
// the speed of memory is the limit.
#pragma once
#include "attention.h"

namespace {

constexpr i64 SINGLE_PREFETCH_KEYS = 24;

// Rescales Vecs vectors of `value_sum`, from dimension `dim` on, and adds the weighted values.
// Each vector reads at most `max_lanes` of a value's elements.
template <int Vecs, class T>
INLINE void add_values(float* value_sum, const T* const* values, i64 dim, i64 max_lanes,
                       const float* weights, i64 num_keys, float rescale) {
    vec sums[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) {
        sums[v] = load(value_sum + dim + v * LANES) * rescale;
    }
    for (i64 j = 0; j < num_keys; j++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
            sums[v] += weights[j] * load(values[j] + dim + v * LANES, max_lanes);
        }
    }
    UNROLL for (int v = 0; v < Vecs; v++) {
        store(value_sum + dim + v * LANES, sums[v]);
    }
}

// Returns the dot product of a stored key and a widened query.
template <class T> INLINE float dot_key(const T* key, const float* query, i64 key_dim) {
    // Two sums let two multiplications be under way at once.
    vec even = {};
    vec odd = {};
    i64 dim = 0;
    for (; dim + 2 * LANES <= key_dim; dim += 2 * LANES) {
        even += load(key + dim) * load(query + dim);
        odd += load(key + dim + LANES) * load(query + dim + LANES);
    }
    for (; dim < key_dim; dim += LANES) {
        even += load(key + dim, key_dim - dim) * load(query + dim);
    }
    return sum_lanes(even + odd);
}

template <class T> void attend_single(const KvHead<T>& kv, i64 token, i64 head, float* scratch) {
    const Attention& args = kv.args;
    float* query = scratch;
    float* value_sum = query + round_up(args.key_dim, LANES);
    widen(query, kv.query(token, head), args.key_dim);
    std::fill_n(value_sum, round_up(args.value_dim, LANES), 0.f);
    vec slope = splat(args.slopes ? args.slopes[head] : 0);
    vec lane_numbers;
    for (int i = 0; i < LANES; i++) {
        lane_numbers[i] = i;
    }
    float max_score = NO_SCORE;
    float weight_sum = 0;
    float block[BLOCK_KEYS] = {};  // It holds dot products, then scores, and then weights.
    const T* values[BLOCK_KEYS];

    i64 last_key = args.last_keys[token];
    for (i64 first_key = args.first_keys[token]; first_key <= last_key; first_key += BLOCK_KEYS) {
        i64 num_keys = std::min(BLOCK_KEYS, last_key + 1 - first_key);
        for (i64 j = 0; j < num_keys; j++) {
            i64 slot = kv.slot(first_key + j);
            const T* key = kv.key(slot);
            values[j] = kv.value(slot);
            i64 slot_ahead = kv.slot(std::min(first_key + j + SINGLE_PREFETCH_KEYS, last_key));
            for (i64 dim = 0; dim < args.key_dim; dim += CACHE_LINE_BYTES / sizeof(T)) {
                prefetch(kv.key(slot_ahead) + dim);
                prefetch(values[j] + dim);
            }
            block[j] = dot_key(key, query, args.key_dim);
        }

        vec max_scores = splat(max_score);
        for (i64 j = 0; j < num_keys; j += LANES) {
            vec distances = float(last_key - first_key - j) - lane_numbers;
            vec scores = scores_from(args, load(block + j), slope, distances);
            scores = select(lane_numbers < float(num_keys - j), scores, splat(NO_SCORE));
            max_scores = max(max_scores, scores);
            store(block + j, scores);
        }
        float previous_max = max_score;
        for (int i = 0; i < LANES; i++) {
            max_score = std::max(max_score, max_scores[i]);
        }

        vec block_weight_sum = {};
        for (i64 j = 0; j < num_keys; j += LANES) {
            vec weights = exp(load(block + j) - max_score);
            block_weight_sum += weights;
            store(block + j, weights);
        }
        float rescale = std::exp(previous_max - max_score);
        weight_sum = weight_sum * rescale + sum_lanes(block_weight_sum);

        i64 dim = 0;
        for (; dim + 4 * LANES <= args.value_dim; dim += 4 * LANES) {
            add_values<4>(value_sum, values, dim, LANES, block, num_keys, rescale);
        }
        for (; dim < args.value_dim; dim += LANES) {
            add_values<1>(value_sum, values, dim, args.value_dim - dim, block, num_keys, rescale);
        }
    }

    for (i64 dim = 0; dim < args.value_dim; dim += LANES) {
        store(kv.out(token, head) + dim, load(value_sum + dim) / weight_sum, args.value_dim - dim);
    }
    if (args.log_sums) args.log_sums[token * args.heads + head] = max_score + std::log(weight_sum);
}

}  // namespace
