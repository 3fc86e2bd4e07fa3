// What both forms of paged attention share: their arguments, and how to find a key or a value.
#pragma once
#include "simd.h"

// This is mirrored in library.py, and AttentionMetadata in base.py describes the page table.
// Strides count elements, and the elements of one head are contiguous.
struct Attention {
    const char* queries;         // [heads][tokens][key_dim]
    const char* keys;            // [kv_heads][slots][key_dim]
    const char* values;          // [kv_heads][slots][value_dim]
    char* out;                   // [tokens][heads][value_dim], contiguous
    float* log_sums;             // [tokens][heads], or null
    const float* slopes;         // [heads] for ALiBi, or null
    const int32_t* first_keys;   // [tokens]
    const int32_t* last_keys;    // [tokens], inclusive
    const int32_t* span_starts;  // [spans + 1]
    const int32_t* pages;        // [spans][pages_stride]
    i64 dtype;
    i64 spans;
    i64 pages_stride;
    i64 page_shift;
    i64 heads;
    i64 kv_heads;
    i64 key_dim;
    i64 value_dim;
    i64 query_head_stride;
    i64 query_stride;
    i64 key_head_stride;
    i64 key_stride;
    i64 value_head_stride;
    i64 value_stride;
    double scale;
    double softcap;  // Zero means none.
};

namespace {

constexpr i64 BLOCK_KEYS = 48;
constexpr float NO_SCORE = -1e30f;  // It is finite, so subtracting it from itself gives no NaN.

// Some of the queries that use one head's keys in one span. They are numbered token by token, and
// within a token through the heads that share those keys.
struct Task {
    int32_t span;
    int32_t kv_head;
    int32_t first_query;
    int32_t num_queries;
    // A task may take only some of the keys. It then leaves each query's output, followed by its
    // log-sum-exp, in `partial`: [num_queries][value_dim + 1].
    int32_t first_key = 0;
    int32_t last_key = INT32_MAX;
    float* partial = nullptr;
};

// The keys and values of one head of one sequence.
template <class T> struct KvHead {
    const Attention& args;
    i64 span;
    i64 kv_head;

    INLINE i64 slot(i64 position) const {
        i64 page = args.pages[span * args.pages_stride + (position >> args.page_shift)];
        return (page << args.page_shift) + (position & ((i64(1) << args.page_shift) - 1));
    }

    INLINE const T* key(i64 slot) const {
        return (const T*)args.keys + kv_head * args.key_head_stride + slot * args.key_stride;
    }

    INLINE const T* value(i64 slot) const {
        return (const T*)args.values + kv_head * args.value_head_stride + slot * args.value_stride;
    }

    INLINE const T* query(i64 token, i64 head) const {
        return (const T*)args.queries + head * args.query_head_stride + token * args.query_stride;
    }

    INLINE T* out(i64 token, i64 head) const {
        return (T*)args.out + (token * args.heads + head) * args.value_dim;
    }
};

// Turns the dot products of queries and keys into scores, with the scale, the cap and ALiBi.
INLINE vec scores_from(const Attention& args, vec dots, vec slopes, vec distances) {
    vec scores = dots * float(args.scale);
    if (args.softcap) scores = tanh(scores * float(1 / args.softcap)) * float(args.softcap);
    return args.slopes ? scores - slopes * distances : scores;
}

}  // namespace
