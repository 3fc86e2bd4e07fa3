// Attention for many queries, as in prefill. The queries lie across the vector lanes, in the tiles
// of tile.h. With Pairs, a key's pairs lie along the head, and a value's come from two keys.
#pragma once
#include <type_traits>

#include "attention.h"
#include "tile.h"

namespace {

constexpr i64 TASK_TILES = 4;  // So many tiles of queries share one widened block of keys.
constexpr i64 TILED_PREFETCH_KEYS = 16;
// This is far below even the starting maximum, so that its weight is always zero.
constexpr float MASKED_SCORE = 2 * NO_SCORE;

// The online softmax of one tile of queries, with a query in each lane.
struct TileSoftmax {
    vec first_keys[TILE_VECS];
    vec last_keys[TILE_VECS];
    vec slopes[TILE_VECS];
    vec max_scores[TILE_VECS];
    vec weight_sums[TILE_VECS];
    // No query sees a key outside this range.
    i64 first_seen = INT32_MAX;
    i64 last_seen = -1;
    // Every query sees every key in this one.
    i64 first_common = 0;
    i64 last_common = INT32_MAX;

    // Sets up the query at `index` in the tile.
    INLINE void start_query(int index, i64 first_key, i64 last_key, float slope) {
        int v = index / LANES;
        int lane = index % LANES;
        first_keys[v][lane] = first_key;
        last_keys[v][lane] = last_key;
        slopes[v][lane] = slope;
        max_scores[v][lane] = NO_SCORE;
        weight_sums[v][lane] = 0;
        first_seen = std::min(first_seen, first_key);
        last_seen = std::max(last_seen, last_key);
        first_common = std::max(first_common, first_key);
        last_common = std::min(last_common, last_key);
    }

    // Turns the dot products in block[num_keys][TILE_TOKENS] into weights, and rescales
    // value_sum[value_dim][TILE_TOKENS] to match. With Pairs, each two keys' weights share a line.
    template <bool Pairs>
    INLINE void add_block(const Attention& args, i64 first_key, i64 num_keys, float* block,
                          float* value_sum) {
        // Scores that need only scaling are never stored. The scale is applied as they are used.
        bool needs_only_scale = !args.softcap && !args.slopes && args.scale > 0 &&
                                first_key >= first_common &&
                                first_key + num_keys - 1 <= last_common;
        float scale = needs_only_scale ? args.scale : 1;
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            float* column = block + v * LANES;
            vec new_max = splat(MASKED_SCORE);
            if (needs_only_scale) {
                for (i64 j = 0; j < num_keys; j++) {
                    new_max = max(new_max, load(column + j * TILE_TOKENS));
                }
            } else {
                for (i64 j = 0; j < num_keys; j++) {
                    vec position = splat(first_key + j);
                    vec dots = load(column + j * TILE_TOKENS);
                    vec scores = scores_from(args, dots, slopes[v], last_keys[v] - position);
                    ivec is_visible = (position >= first_keys[v]) & (position <= last_keys[v]);
                    scores = select(is_visible, scores, splat(MASKED_SCORE));
                    new_max = max(new_max, scores);
                    store(column + j * TILE_TOKENS, scores);
                }
            }
            new_max = max(max_scores[v], new_max * scale);

            auto weight_of = [&](i64 j) {
                return exp(load(column + j * TILE_TOKENS) * scale - new_max);
            };
            vec block_weight_sum = {};
            for (i64 j = 0; j < num_keys; j += Pairs ? 2 : 1) {
                vec weight = weight_of(j);
                vec partner = Pairs && j + 1 < num_keys ? weight_of(j + 1) : vec{};
                block_weight_sum += weight + partner;
                vec line = Pairs ? round_to_pair(weight, partner) : weight;
                store(column + (j >> Pairs) * TILE_TOKENS, line);
            }

            vec rescale = exp(max_scores[v] - new_max);
            max_scores[v] = new_max;
            weight_sums[v] = weight_sums[v] * rescale + block_weight_sum;
            if (sum_lanes(1.f - rescale) == 0) continue;  // No maximum has changed.
            float* sum = value_sum + v * LANES;
            for (; sum < value_sum + args.value_dim * TILE_TOKENS; sum += TILE_TOKENS) {
                store(sum, load(sum) * rescale);
            }
        }
    }
};

// Widens value j of a block into `line`. With Pairs, an even j fills the low halves of the line,
// and the odd one after it fills the high halves.
template <bool Pairs, class T>
INLINE void widen_value(const KvHead<T>& kv, i64 slot, i64 j, float* line) {
    for (i64 dim = 0; dim < kv.args.value_dim; dim += LANES) {
        uvec bits = (uvec)load(kv.value(slot) + dim, kv.args.value_dim - dim);
        if constexpr (Pairs) bits = j % 2 ? bits | (uvec)load(line + dim) : bits >> 16;
        store(line + dim, (vec)bits);
    }
}

template <bool Pairs, class T>
void attend_tiles(const KvHead<T>& kv, const Task& task, float* scratch) {
    using Element = std::conditional_t<Pairs, float, T>;
    const Attention& args = kv.args;
    i64 first_query = task.first_query;
    i64 num_queries = task.num_queries;
    i64 group_size = args.heads / args.kv_heads;
    i64 num_tiles = ceil_div(num_queries, TILE_TOKENS);
    auto token_of = [&](i64 query) {
        return args.span_starts[kv.span] + (first_query + query) / group_size;
    };
    auto head_of = [&](i64 query) {
        return kv.kv_head * group_size + (first_query + query) % group_size;
    };

    i64 key_elements = args.key_dim >> Pairs;
    i64 key_pitch = round_up(key_elements, LANES);
    i64 value_pitch = round_up(args.value_dim + TILE_ROWS, LANES);
    float* keys = scratch;                              // [BLOCK_KEYS][key_pitch]
    float* values = keys + BLOCK_KEYS * key_pitch;      // [BLOCK_KEYS][value_pitch]
    float* block = values + BLOCK_KEYS * value_pitch;   // [BLOCK_KEYS][TILE_TOKENS]
    float* queries = block + BLOCK_KEYS * TILE_TOKENS;  // [tiles][key_pitch][TILE_TOKENS]
    // The sums of values are [tiles][value_pitch][TILE_TOKENS].
    float* value_sums = queries + num_tiles * key_pitch * TILE_TOKENS;
    std::fill(keys, block, 0.f);
    // In latent attention, each value is the start of its key, and is widened with it.
    bool values_are_keys = !Pairs && args.values == args.keys && args.value_dim <= args.key_dim &&
                           args.value_stride == args.key_stride && args.kv_heads == 1;
    const float* value_rows = values_are_keys ? keys : values;
    i64 value_row_pitch = values_are_keys ? key_pitch : value_pitch;
    std::fill_n(value_sums, num_tiles * value_pitch * TILE_TOKENS, 0.f);

    // First, pack the queries, and find the keys that any of them sees.
    TileSoftmax softmaxes[TASK_TILES];
    i64 first_seen = INT32_MAX;
    i64 last_seen = -1;
    for (i64 tile = 0; tile < num_tiles; tile++) {
        TileSoftmax& softmax = softmaxes[tile];
        i64 start = tile * TILE_TOKENS;
        pack_tile(queries + start * key_pitch, num_queries - start, key_elements, [&](i64 i) {
            return (const Element*)kv.query(token_of(start + i), head_of(start + i));
        });
        for (int i = 0; i < TILE_TOKENS; i++) {
            i64 query = std::min(start + i, num_queries - 1);  // Spare lanes repeat the last one.
            i64 token = token_of(query);
            float slope = args.slopes ? args.slopes[head_of(query)] : 0;
            i64 first_key = std::max(args.first_keys[token], task.first_key);
            softmax.start_query(i, first_key, std::min(args.last_keys[token], task.last_key), slope);
        }
        first_seen = std::min(first_seen, softmax.first_seen);
        last_seen = std::max(last_seen, softmax.last_seen);
    }

    // Then widen each block of keys and values once, and use it for every tile that sees it.
    for (i64 first_key = first_seen; first_key <= last_seen; first_key += BLOCK_KEYS) {
        for (i64 j = 0; j < std::min(BLOCK_KEYS, last_seen + 1 - first_key); j++) {
            i64 slot = kv.slot(first_key + j);
            i64 slot_ahead = kv.slot(std::min(first_key + j + TILED_PREFETCH_KEYS, last_seen));
            for (i64 dim = 0; dim < args.key_dim; dim += CACHE_LINE_BYTES / sizeof(T)) {
                prefetch(kv.key(slot_ahead) + dim);
                prefetch(kv.value(slot_ahead) + dim);
            }
            widen(keys + j * key_pitch, (const Element*)kv.key(slot), key_elements);
            if (!values_are_keys) widen_value<Pairs>(kv, slot, j, values + (j >> Pairs) * value_pitch);
        }
        for (i64 tile = 0; tile < num_tiles; tile++) {
            TileSoftmax& softmax = softmaxes[tile];
            i64 num_keys = std::min(BLOCK_KEYS, softmax.last_seen + 1 - first_key);
            if (num_keys <= 0 || first_key + num_keys <= softmax.first_seen) continue;
            float* tile_queries = queries + tile * TILE_TOKENS * key_pitch;
            float* value_sum = value_sums + tile * TILE_TOKENS * value_pitch;
            for (i64 j = 0; j < num_keys; j += TILE_ROWS) {
                multiply_tile<Pairs>(keys + j * key_pitch, key_pitch, 1, tile_queries, key_elements,
                                     block + j * TILE_TOKENS, false);
            }
            softmax.template add_block<Pairs>(args, first_key, num_keys, block, value_sum);
            i64 weight_lines = (num_keys + Pairs) >> Pairs;
            for (i64 dim = 0; dim < args.value_dim; dim += TILE_ROWS) {
                multiply_tile<Pairs>(value_rows + dim, 1, value_row_pitch, block, weight_lines,
                                     value_sum + dim * TILE_TOKENS, true);
            }
        }
    }

    // Last, divide by the sums of the weights, and write each query's output.
    for (i64 tile = 0; tile < num_tiles; tile++) {
        i64 start = tile * TILE_TOKENS;
        i64 tile_queries = std::min<i64>(TILE_TOKENS, num_queries - start);
        auto write = [&](i64 i, i64 dim, vec value_sum) {
            i64 token = token_of(start + i);
            i64 head = head_of(start + i);
            float max_score = softmaxes[tile].max_scores[i / LANES][i % LANES];
            float weight_sum = softmaxes[tile].weight_sums[i / LANES][i % LANES];
            if (task.partial) {
                float* partial = task.partial + (start + i) * (args.value_dim + 1);
                store(partial + dim, value_sum / weight_sum, args.value_dim - dim);
                if (dim == 0) partial[args.value_dim] = max_score + std::log(weight_sum);
                return;
            }
            store(kv.out(token, head) + dim, value_sum / weight_sum, args.value_dim - dim);
            if (args.log_sums && dim == 0) {
                args.log_sums[token * args.heads + head] = max_score + std::log(weight_sum);
            }
        };
        unpack_tile(value_sums + start * value_pitch, tile_queries, args.value_dim, write);
    }
}

}  // namespace
