// The register tile behind both the matmul and attention of many tokens.
//
// Tokens lie across the lanes, and weights (or keys, or values) are broadcast one at a time.
// So weights are never transposed, and a tile is efficient from TILE_TOKENS tokens up.
#pragma once
#include "simd.h"

#if defined(__aarch64__) && !defined(EMULATE_AVX512)
constexpr int TILE_VECS = 4;
#else
constexpr int TILE_VECS = 2;
#endif
constexpr int TILE_ROWS = LANES == 16 ? 12 : 6;
constexpr int TILE_TOKENS = TILE_VECS * LANES;

#if defined(__AVX512BF16__) || defined(EMULATE_AVX512)
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif

// With Pairs, each 32-bit lane of a and b holds two bf16 values, and both products are added.
template <bool Pairs> INLINE vec multiply_add(vec total, vec a, vec b) {
    if constexpr (!Pairs) {
        return total + a * b;
    } else {
#if defined(__AVX512BF16__)
        return (vec)_mm512_dpbf16_ps((__m512)total, (__m512bh)a, (__m512bh)b);
#else
        total += (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
        return total + (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
#endif
    }
}

// Two finite numbers in each lane, as bf16.
INLINE vec round_to_pair(vec low, vec high) { return (vec)(((uvec)low + 0x8000) >> 16 | (((uvec)high + 0x8000) & 0xffff0000)); }

// c[r][t] (+)= sum over k of a[r * a_row + k * a_step] * b[k][t], for TILE_ROWS r and the first Vecs * LANES t.
template <bool Pairs = false, int Vecs = TILE_VECS>
INLINE void tile(const float* a, i64 a_row, i64 a_step, const float* b, i64 depth, float* c, bool add) {
    vec total[TILE_ROWS][Vecs] = {};
#pragma GCC unroll 4
    for (i64 k = 0; k < depth; k++, a += a_step, b += TILE_TOKENS) {
        vec tokens[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) tokens[v] = load(b + v * LANES);
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            vec weight = Pairs ? (vec)(uvec{} + read_unaligned<uint32_t>(a + r * a_row)) : splat(a[r * a_row]);
            UNROLL for (int v = 0; v < Vecs; v++) total[r][v] = multiply_add<Pairs>(total[r][v], weight, tokens[v]);
        }
    }
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
        UNROLL for (int v = 0; v < Vecs; v++) {
            float* at = c + r * TILE_TOKENS + v * LANES;
            store(at, add ? total[r][v] + load(at) : total[r][v]);
        }
}

// Lays `count` rows across the lanes: packed[k][t] = row(t)[k], zero for missing tokens.
// Writes round_up(depth, LANES) lines.
template <class Row> INLINE void pack_tokens(float* packed, i64 count, i64 depth, Row row) {
    for (i64 t = 0; t < TILE_TOKENS; t += LANES) {
        decltype(row(0)) rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = t + i < count ? row(t + i) : nullptr;
        for (i64 k = 0; k < depth; k += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = rows[i] ? load(rows[i] + k, depth - k) : vec{};
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(packed + (k + i) * TILE_TOKENS + t, square[i]);
        }
    }
}

// Step k of a matrix that is stored step by step, `stride` apart. With Pairs, a step is two such lines of bf16.
template <bool Pairs, class T> INLINE vec load_step(const T* first, i64 stride, i64 k, i64 count) {
    if constexpr (Pairs) {
        const bf16* low = (const bf16*)first + 2 * k * stride;
        return (vec)((uvec)load(low, count) >> 16 | (uvec)load(low + stride, count));
    } else {
        return load(first + k * stride, count);
    }
}

// The inverse of pack_tokens: calls emit(t, k, packed[k .. k + LANES][t]). Reads round_up(depth, LANES) lines.
template <class Emit> INLINE void unpack_tokens(const float* packed, i64 count, i64 depth, Emit emit) {
    for (i64 t = 0; t < count; t += LANES)
        for (i64 k = 0; k < depth; k += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = load(packed + (k + i) * TILE_TOKENS + t);
            transpose(square);
            for (int i = 0; i < std::min<i64>(LANES, count - t); i++) emit(t + i, k, square[i]);
        }
}
