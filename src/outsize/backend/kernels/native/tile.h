// The register tile behind both the matmul and the attention of many tokens.
//
// Tokens lie across the vector lanes, and weights (or keys, or values) are broadcast one at a time.
// So weights are never transposed, and a tile is efficient from TILE_TOKENS tokens up.
//
// Many templates have a parameter `Pairs`. With it, each 32-bit "float" holds two bf16 values that
// are neighbours along the dimension being summed, as AVX-512's bf16 instruction takes them.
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

// Returns total + a * b. With Pairs, both of each lane's products are added.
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

// Rounds two finite numbers in each lane to a pair of bf16 values.
INLINE vec round_to_pair(vec low, vec high) {
    uvec low_bits = ((uvec)low + 0x8000) >> 16;
    uvec high_bits = ((uvec)high + 0x8000) & 0xffff0000;
    return (vec)(low_bits | high_bits);
}

// Computes sums[row][token] for TILE_ROWS rows and the first Vecs * LANES tokens, or adds to it.
// That is the sum over k of weights[row * row_stride + k * k_stride] * tokens[k][token].
template <bool Pairs = false, int Vecs = TILE_VECS>
INLINE void multiply_tile(const float* weights, i64 row_stride, i64 k_stride, const float* tokens,
                          i64 depth, float* sums, bool add) {
    vec totals[TILE_ROWS][Vecs] = {};
#pragma GCC unroll 4
    for (i64 k = 0; k < depth; k++, weights += k_stride, tokens += TILE_TOKENS) {
        vec inputs[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) {
            inputs[v] = load(tokens + v * LANES);
        }
        UNROLL for (int row = 0; row < TILE_ROWS; row++) {
            const float* from = weights + row * row_stride;
            // A pair is broadcast as an integer, since its bits are no valid float.
            vec weight = Pairs ? (vec)(uvec{} + read_unaligned<uint32_t>(from)) : splat(*from);
            UNROLL for (int v = 0; v < Vecs; v++) {
                totals[row][v] = multiply_add<Pairs>(totals[row][v], weight, inputs[v]);
            }
        }
    }
    UNROLL for (int row = 0; row < TILE_ROWS; row++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
            float* to = sums + row * TILE_TOKENS + v * LANES;
            store(to, add ? totals[row][v] + load(to) : totals[row][v]);
        }
    }
}

// Lays up to TILE_TOKENS tokens across the lanes, so that tile[k][token] = token_at(token)[k].
// Missing tokens are zero. It writes round_up(depth, LANES) lines of the tile.
template <class TokenAt>
INLINE void pack_tile(float* tile, i64 num_tokens, i64 depth, TokenAt token_at) {
    for (i64 token = 0; token < TILE_TOKENS; token += LANES) {
        decltype(token_at(0)) sources[LANES];
        for (int i = 0; i < LANES; i++) {
            sources[i] = token + i < num_tokens ? token_at(token + i) : nullptr;
        }
        for (i64 k = 0; k < depth; k += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = sources[i] ? load(sources[i] + k, depth - k) : vec{};
            }
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) {
                store(tile + (k + i) * TILE_TOKENS + token, square[i]);
            }
        }
    }
}

// Undoes pack_tile, by calling emit(token, k, values) with tile[k .. k + LANES][token].
// It reads round_up(depth, LANES) lines of the tile.
template <class Emit>
INLINE void unpack_tile(const float* tile, i64 num_tokens, i64 depth, Emit emit) {
    for (i64 token = 0; token < num_tokens; token += LANES) {
        for (i64 k = 0; k < depth; k += LANES) {
            vec square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = load(tile + (k + i) * TILE_TOKENS + token);
            }
            transpose(square);
            for (int i = 0; i < std::min<i64>(LANES, num_tokens - token); i++) {
                emit(token + i, k, square[i]);
            }
        }
    }
}

// Loads up to `count` values of line k of a matrix that is stored with k as its outer dimension.
// With Pairs, it joins the lines 2k and 2k + 1 of a bf16 matrix.
template <bool Pairs, class T> INLINE vec load_line(const T* matrix, i64 stride, i64 k, i64 count) {
    if constexpr (Pairs) {
        const bf16* even_line = (const bf16*)matrix + 2 * k * stride;
        return (vec)((uvec)load(even_line, count) >> 16 | (uvec)load(even_line + stride, count));
    } else {
        return load(matrix + k * stride, count);
    }
}
