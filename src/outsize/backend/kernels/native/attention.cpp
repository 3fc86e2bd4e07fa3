// Attention over paged keys and values, a block of keys at a time, so no score matrix is built.
#include <type_traits>
#include <vector>

#include "threads.h"
#include "tile.h"

// Mirrored in library.py. Strides count elements; head dimensions are contiguous.
struct Attention {
    const char *queries, *keys, *values;  // [heads][tokens or slots][dim]
    char* out;                            // [tokens][heads][value_dim], contiguous
    float* log_sums;                      // [tokens][heads], or null
    const float* slopes;                  // ALiBi, per head, or null
    const int32_t *first_keys, *last_keys;  // per token, inclusive, counted along its own sequence
    const int32_t* span_starts;             // [spans + 1]: the tokens of one sequence
    const int32_t* pages;                   // [spans][pages_stride]
    i64 dtype, spans, pages_stride, page_shift, heads, kv_heads, key_dim, value_dim;
    i64 query_head_stride, query_stride, key_head_stride, key_stride, value_head_stride, value_stride;
    double scale, softcap;
};

namespace {

constexpr i64 BLOCK_KEYS = 48;
constexpr i64 TASK_TILES = 4;  // tiles of queries that share one widened block of keys
constexpr float NO_SCORE = -1e30f;

// The keys and values of one head of one sequence.
template <class T> struct Head {
    const Attention& a;
    i64 span, kv_head;

    INLINE i64 slot(i64 key) const {
        i64 page = a.pages[span * a.pages_stride + (key >> a.page_shift)];
        return (page << a.page_shift) + (key & ((i64(1) << a.page_shift) - 1));
    }
    INLINE const T* key(i64 slot) const { return (const T*)a.keys + kv_head * a.key_head_stride + slot * a.key_stride; }
    INLINE const T* value(i64 slot) const {
        return (const T*)a.values + kv_head * a.value_head_stride + slot * a.value_stride;
    }
    INLINE const T* query(i64 token, i64 head) const {
        return (const T*)a.queries + head * a.query_head_stride + token * a.query_stride;
    }
    INLINE T* out(i64 token, i64 head) const { return (T*)a.out + (token * a.heads + head) * a.value_dim; }
};

INLINE vec finish_scores(const Attention& a, vec products, vec slopes, vec distances) {
    vec scores = products * float(a.scale);
    if (a.softcap) scores = tanh(scores * float(1 / a.softcap)) * float(a.softcap);
    return a.slopes ? scores - slopes * distances : scores;
}

template <int Vecs, class T>
INLINE void add_values(float* total, const T* const* values, i64 d, i64 left, const float* weights, i64 count, float keep) {
    vec sums[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) sums[v] = load(total + d + v * LANES) * keep;
    for (i64 j = 0; j < count; j++)
        UNROLL for (int v = 0; v < Vecs; v++) sums[v] += weights[j] * load(values[j] + d + v * LANES, left);
    UNROLL for (int v = 0; v < Vecs; v++) store(total + d + v * LANES, sums[v]);
}

// One query, with the head dimension across the lanes. Memory is the limit.
template <class T> void attend_one(const Head<T>& kv, i64 token, i64 head, float* scratch) {
    const Attention& a = kv.a;
    float *query = scratch, *total = query + round_up(a.key_dim, LANES);
    widen(query, kv.query(token, head), a.key_dim);
    std::fill_n(total, round_up(a.value_dim, LANES), 0.f);
    vec lane, slope = splat(a.slopes ? a.slopes[head] : 0);
    for (int i = 0; i < LANES; i++) lane[i] = i;
    float best = NO_SCORE, weight_sum = 0, scores[BLOCK_KEYS] = {};
    const T* values[BLOCK_KEYS];
    i64 last = a.last_keys[token];
    for (i64 first = a.first_keys[token]; first <= last; first += BLOCK_KEYS) {
        i64 count = std::min(BLOCK_KEYS, last + 1 - first);
        for (i64 j = 0; j < count; j++) {
            i64 slot = kv.slot(first + j);
            const T* key = kv.key(slot);
            values[j] = kv.value(slot);
            i64 ahead = kv.slot(std::min(first + j + 24, last));
            for (i64 d = 0; d < a.key_dim; d += 64 / sizeof(T)) {
                prefetch(kv.key(ahead) + d);
                prefetch(values[j] + d);
            }
            vec even = {}, odd = {};
            i64 d = 0;
            for (; d + 2 * LANES <= a.key_dim; d += 2 * LANES) {
                even += load(key + d) * load(query + d);
                odd += load(key + d + LANES) * load(query + d + LANES);
            }
            for (; d < a.key_dim; d += LANES) even += load(key + d, a.key_dim - d) * load(query + d);
            scores[j] = sum(even + odd);
        }
        vec highest = splat(best), weights = {};
        for (i64 j = 0; j < count; j += LANES) {
            vec s = finish_scores(a, load(scores + j), slope, float(last - first - j) - lane);
            s = select(lane < float(count - j), s, splat(NO_SCORE));
            highest = max(highest, s);
            store(scores + j, s);
        }
        float earlier = best;
        for (int i = 0; i < LANES; i++) best = std::max(best, highest[i]);
        for (i64 j = 0; j < count; j += LANES) {
            vec w = exp(load(scores + j) - best);
            weights += w;
            store(scores + j, w);
        }
        float keep = std::exp(earlier - best);
        weight_sum = weight_sum * keep + sum(weights);
        i64 d = 0;
        for (; d + 4 * LANES <= a.value_dim; d += 4 * LANES) add_values<4>(total, values, d, LANES, scores, count, keep);
        for (; d < a.value_dim; d += LANES) add_values<1>(total, values, d, a.value_dim - d, scores, count, keep);
    }
    for (i64 d = 0; d < a.value_dim; d += LANES)
        store(kv.out(token, head) + d, load(total + d) / weight_sum, a.value_dim - d);
    if (a.log_sums) a.log_sums[token * a.heads + head] = best + std::log(weight_sum);
}

// The running softmax of one tile of queries, a query in each lane.
struct Softmax {
    vec first[TILE_VECS], last[TILE_VECS], slope[TILE_VECS], best[TILE_VECS], weight_sum[TILE_VECS];
    i64 lowest = INT32_MAX, highest = -1;  // of the keys that any query sees
    i64 all_from = 0, all_to = INT32_MAX;  // and that every query does

    // Turns products[count][TILE_TOKENS] into weights, and rescales total[dim][TILE_TOKENS] to match.
    // With Pairs, the weights of each two keys end up as bf16 in one line.
    template <bool Pairs>
    INLINE void add_block(const Attention& a, i64 first_key, i64 count, float* products, float* total) {
        bool plain = !a.softcap && !a.slopes && a.scale > 0 && first_key >= all_from && first_key + count - 1 <= all_to;
        float scale = plain ? a.scale : 1;
        UNROLL for (int v = 0; v < TILE_VECS; v++) {
            float* column = products + v * LANES;
            vec high = splat(2 * NO_SCORE), weights = {};
            for (i64 j = 0; plain && j < count; j++) high = max(high, load(column + j * TILE_TOKENS));
            for (i64 j = 0; !plain && j < count; j++) {
                vec key = splat(first_key + j);
                vec s = finish_scores(a, load(column + j * TILE_TOKENS), slope[v], last[v] - key);
                s = select((key >= first[v]) & (key <= last[v]), s, splat(2 * NO_SCORE));
                high = max(high, s);
                store(column + j * TILE_TOKENS, s);
            }
            high = max(best[v], high * scale);
            auto weight = [&](i64 j) { return exp(load(column + j * TILE_TOKENS) * scale - high); };
            for (i64 j = 0; j < count; j += 1 + Pairs) {
                vec w = weight(j), next = Pairs && j + 1 < count ? weight(j + 1) : vec{};
                weights += w + next;
                store(column + (j >> Pairs) * TILE_TOKENS, Pairs ? round_to_pair(w, next) : w);
            }
            vec keep = exp(best[v] - high);
            best[v] = high, weight_sum[v] = weight_sum[v] * keep + weights;
            if (sum(1.f - keep) == 0) continue;
            for (float* at = total + v * LANES; at < total + a.value_dim * TILE_TOKENS; at += TILE_TOKENS)
                store(at, load(at) * keep);
        }
    }
};

// Queries [start, start + count) of a span, numbered token by token through the heads that share `kv`.
// With Pairs, two bf16 values travel as one float: along the head for keys, and from two keys for values.
template <bool Pairs, class T> void attend_tiles(const Head<T>& kv, i64 start, i64 count, float* scratch) {
    using Unit = std::conditional_t<Pairs, float, T>;
    const Attention& a = kv.a;
    i64 group = a.heads / a.kv_heads, tiles = ceil_div(count, TILE_TOKENS);
    auto token_of = [&](i64 q) { return a.span_starts[kv.span] + (start + q) / group; };
    auto head_of = [&](i64 q) { return kv.kv_head * group + (start + q) % group; };
    i64 key_units = a.key_dim >> Pairs, key_pitch = round_up(key_units, LANES);
    i64 value_pitch = round_up(a.value_dim + TILE_ROWS, LANES);
    float *keys = scratch, *values = keys + BLOCK_KEYS * key_pitch, *products = values + BLOCK_KEYS * value_pitch;
    float *queries = products + BLOCK_KEYS * TILE_TOKENS, *totals = queries + tiles * key_pitch * TILE_TOKENS;
    std::fill(keys, products, 0.f);
    std::fill_n(totals, tiles * value_pitch * TILE_TOKENS, 0.f);

    Softmax softmax[TASK_TILES];
    i64 lowest = INT32_MAX, highest = -1;
    for (i64 t = 0; t < tiles; t++) {
        Softmax& s = softmax[t];
        i64 base = t * TILE_TOKENS;
        pack_tokens(queries + base * key_pitch, count - base, key_units,
                    [&](i64 i) { return (const Unit*)kv.query(token_of(base + i), head_of(base + i)); });
        for (int i = 0; i < TILE_TOKENS; i++) {
            i64 q = std::min(base + i, count - 1), first = a.first_keys[token_of(q)], last = a.last_keys[token_of(q)];
            int v = i / LANES, lane = i % LANES;
            s.first[v][lane] = first, s.last[v][lane] = last, s.slope[v][lane] = a.slopes ? a.slopes[head_of(q)] : 0;
            s.best[v][lane] = NO_SCORE, s.weight_sum[v][lane] = 0;
            s.lowest = std::min(s.lowest, first), s.highest = std::max(s.highest, last);
            s.all_from = std::max(s.all_from, first), s.all_to = std::min(s.all_to, last);
        }
        lowest = std::min(lowest, s.lowest), highest = std::max(highest, s.highest);
    }

    for (i64 first = lowest; first <= highest; first += BLOCK_KEYS) {
        for (i64 j = 0; j < std::min(BLOCK_KEYS, highest + 1 - first); j++) {
            i64 slot = kv.slot(first + j), ahead = kv.slot(std::min(first + j + 16, highest));
            for (i64 d = 0; d < a.key_dim; d += 64 / sizeof(T)) prefetch(kv.key(ahead) + d), prefetch(kv.value(ahead) + d);
            widen(keys + j * key_pitch, (const Unit*)kv.key(slot), key_units);
            float* line = values + (j >> Pairs) * value_pitch;
            for (i64 d = 0; d < a.value_dim; d += LANES) {
                uvec bits = (uvec)load(kv.value(slot) + d, a.value_dim - d);
                store(line + d, (vec)(!Pairs ? bits : j % 2 ? bits | (uvec)load(line + d) : bits >> 16));
            }
        }
        for (i64 t = 0; t < tiles; t++) {
            i64 seen = std::min(BLOCK_KEYS, softmax[t].highest + 1 - first);
            if (seen <= 0 || first + seen <= softmax[t].lowest) continue;
            float *packed = queries + t * TILE_TOKENS * key_pitch, *total = totals + t * TILE_TOKENS * value_pitch;
            for (i64 j = 0; j < seen; j += TILE_ROWS)
                tile<Pairs>(keys + j * key_pitch, key_pitch, 1, packed, key_units, products + j * TILE_TOKENS, false);
            softmax[t].template add_block<Pairs>(a, first, seen, products, total);
            for (i64 d = 0; d < a.value_dim; d += TILE_ROWS)
                tile<Pairs>(values + d, 1, value_pitch, products, (seen + Pairs) >> Pairs, total + d * TILE_TOKENS, true);
        }
    }

    for (i64 t = 0; t < tiles; t++)
        unpack_tokens(totals + t * TILE_TOKENS * value_pitch, std::min<i64>(TILE_TOKENS, count - t * TILE_TOKENS),
                      a.value_dim, [&](i64 i, i64 d, vec total) {
            i64 token = token_of(t * TILE_TOKENS + i), head = head_of(t * TILE_TOKENS + i);
            float best = softmax[t].best[i / LANES][i % LANES], weight_sum = softmax[t].weight_sum[i / LANES][i % LANES];
            store(kv.out(token, head) + d, total / weight_sum, a.value_dim - d);
            if (a.log_sums && d == 0) a.log_sums[token * a.heads + head] = best + std::log(weight_sum);
        });
}

}  // namespace

EXPORT void outsize_attention(const Workspace* space, const Attention* attention) {
    const Attention& a = *attention;
    struct Task { int32_t span, kv_head, start, count; };  // a count of 1 is a query on its own
    std::vector<Task> tasks;
    i64 group = a.heads / a.kv_heads;
    for (int32_t span = 0; span < a.spans; span++) {
        i64 tokens = a.span_starts[span + 1] - a.span_starts[span], queries = tokens * group;
        i64 step = tokens > 1 && queries >= TILE_TOKENS / 2 ? TASK_TILES * TILE_TOKENS : 1;
        for (int32_t kv_head = 0; kv_head < a.kv_heads; kv_head++)
            for (int32_t start = (queries - 1) / step * step; start >= 0; start -= step)  // the longest first
                tasks.push_back({span, kv_head, start, int32_t(std::min(step, queries - start))});
    }
    with_type(a.dtype, [&](auto type) {
        space->run(tasks.size(), [&](i64 i, float* scratch) {
            auto [span, kv_head, start, count] = tasks[i];
            Head<decltype(type)> kv{a, span, kv_head};
            if (count == 1)
                return attend_one(kv, a.span_starts[span] + start / group, kv_head * group + start % group, scratch);
            if constexpr (HAS_PAIRS && std::is_same_v<decltype(type), bf16>)
                if (a.key_dim % 2 == 0) return attend_tiles<true>(kv, start, count, scratch);
            attend_tiles<false>(kv, start, count, scratch);
        });
    });
}
