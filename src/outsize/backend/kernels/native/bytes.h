// Products of unsigned levels with signed bytes, four to a lane.
#pragma once
#include "blocks.h"

#if defined(__AVX2__)
constexpr bool HAS_BYTES = true;
#else
constexpr bool HAS_BYTES = false;  // such a build expands the weights to floats
#endif

#if defined(__AVX512F__)
#define SIMD(name, ...) _mm512_##name(__VA_ARGS__)
using ints = __m512i;
#elif defined(__AVX2__)
#define SIMD(name, ...) _mm256_##name(__VA_ARGS__)
using ints = __m256i;
#endif

// Sums at most eight vectors of products. No level is over Top, and no byte is -128.
template <int Top> struct ByteSum {
#if defined(__AVX512VNNI__)
    ints total = {};
    INLINE void add(int, uvec levels, uvec bytes) { total = SIMD(dpbusd_epi32, total, (ints)levels, (ints)bytes); }
    INLINE vec result() const { return (vec)SIMD(cvtepi32_ps, total); }
#elif defined(__AVX2__)
    // Sums stay in 16 bits for as long as they cannot overflow. So levels of 8 bits go as two of 4.
    static constexpr int STEPS = Top == 255 ? 8 : 32767 / (2 * 127 * Top);
    ints total = {}, low = {}, high = {};
    static INLINE ints more(ints sum, uvec a, uvec b) { return SIMD(add_epi16, sum, SIMD(maddubs_epi16, (ints)a, (ints)b)); }
    INLINE ints plus(ints sum, ints pairs, int times) const {
        return SIMD(add_epi32, sum, SIMD(madd_epi16, pairs, SIMD(set1_epi16, times)));
    }
    INLINE void add(int step, uvec levels, uvec bytes) {
        if (step && step % STEPS == 0) total = plus(total, low, 1), low = ints{};
        low = more(low, Top == 255 ? levels & 0x0f0f0f0f : levels, bytes);
        if (Top == 255) high = more(high, levels >> 4 & 0x0f0f0f0f, bytes);
    }
    INLINE vec result() const { return (vec)SIMD(cvtepi32_ps, plus(Top == 255 ? plus(total, high, 16) : total, low, 1)); }
#else
    void add(int, uvec, uvec);
    vec result() const;
#endif
};

// The lanes of blocks `first` and on, each four times.
INLINE vec spread(octet values, int first) {
    uvec places = lanes([&](int n) { return first + n / 4; });
#if defined(__AVX512F__)
    return (vec)_mm512_permutexvar_ps((ints)places, _mm512_castps256_ps512((__m256)values));
#elif defined(__AVX2__)
    return (vec)_mm256_permutevar8x32_ps((__m256)values, (ints)places);
#else
    return (vec)lanes([&](int n) { return read_unaligned<uint32_t>((float*)&values + places[n]); });
#endif
}
