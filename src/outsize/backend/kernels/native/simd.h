// One vector vocabulary for every instruction set. The kernels are compiled once per set.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif
#define INLINE inline __attribute__((always_inline))
#define FLAT __attribute__((flatten))  // inlines lambdas too
#define UNROLL _Pragma("GCC unroll 16")

// EMULATE_AVX512 builds the AVX-512 shapes from portable code, so that any machine can test them.
#if defined(__AVX512F__) || defined(EMULATE_AVX512)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

using i64 = int64_t;
using vec = float __attribute__((vector_size(LANES * 4)));
using ivec = int32_t __attribute__((vector_size(LANES * 4)));
using uvec = uint32_t __attribute__((vector_size(LANES * 4)));
using hvec = uint16_t __attribute__((vector_size(LANES * 2)));

struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };
enum Dtype : i64 { FLOAT32, BFLOAT16, FLOAT16 };

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body> INLINE void with_type(i64 dtype, Body body) {
    if (dtype == FLOAT32) body(float{});
    else if (dtype == BFLOAT16) body(bf16{});
    else body(f16{});
}

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class V> INLINE V read_unaligned(const void* p) {
    V v;
    std::memcpy(&v, p, sizeof v);
    return v;
}

// Into L2: requests for L1 have few buffers, and hold up the loads behind them.
INLINE void prefetch(const void* p) { __builtin_prefetch(p, 0, 2); }

INLINE vec splat(float x) { return x - vec{}; }
INLINE vec select(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec max(vec a, vec b) { return a > b ? a : b; }

INLINE uvec load_halves(const void* p) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32(read_unaligned<__m256i>(p));
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32(read_unaligned<__m128i>(p));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (uvec)vmovl_u16(read_unaligned<uint16x4_t>(p));
#else
    return __builtin_convertvector(read_unaligned<hvec>(p), uvec);
#endif
}

INLINE void store_halves(void* p, uvec v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
#else
    hvec halves = __builtin_convertvector(v, hvec);
#endif
    std::memcpy(p, &halves, sizeof halves);
}

INLINE vec load(const float* p) { return read_unaligned<vec>(p); }
INLINE vec load(const bf16* p) { return (vec)(load_halves(p) << 16); }
INLINE vec load(const f16* p) {
#if defined(__AVX512F__)
    return (vec)_mm512_cvtph_ps(read_unaligned<__m256i>(p));
#elif defined(__AVX2__)
    return (vec)_mm256_cvtph_ps(read_unaligned<__m128i>(p));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (vec)vcvt_f32_f16(read_unaligned<float16x4_t>(p));
#else
    uvec bits = load_halves(p), magnitude = (bits & 0x7fff) << 13;
    vec value = select((ivec)magnitude >= 0x0f800000, (vec)(magnitude | 0x7f800000), (vec)magnitude * 0x1p112f);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
#endif
}

INLINE void store(float* p, vec v) { std::memcpy(p, &v, sizeof v); }
INLINE void store(bf16* p, vec v) {
    uvec bits = (uvec)v, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    store_halves(p, (uvec)select(v == v, (vec)nearest_even, splat(NAN)) >> 16);
}
INLINE void store(f16* p, vec v) {
#if defined(__AVX512F__)
    _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    vst1_u16((uint16_t*)p, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)v)));
#else
    uvec bits = (uvec)v & 0x7fffffff;
    uvec subnormal = (uvec)((vec)bits + 0.5f) - 0x3f000000;  // the addition rounds at 2^-24
    uvec normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    vec half = select((ivec)bits < 0x38800000, (vec)subnormal, (vec)normal);
    half = select((ivec)bits >= 0x47800000, (vec)(uvec{} + 0x7c00), half);
    half = select(v == v, half, (vec)(uvec{} + 0x7e00));
    store_halves(p, (uvec)half | ((uvec)v >> 16 & 0x8000));
#endif
}

// Reads min(count, LANES) values; the other lanes are zero.
template <class T> INLINE vec load(const T* p, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return load(p);
    T padded[LANES] = {};
    if (count > 0) std::memcpy(padded, p, count * sizeof(T));
    return load(padded);
}

template <class T> INLINE void store(T* p, vec v, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return store(p, v);
    T padded[LANES];
    store(padded, v);
    if (count > 0) std::memcpy(p, padded, count * sizeof(T));
}

// Writes round_up(count, LANES) floats, zero past `count`.
template <class T> INLINE void widen(float* to, const T* from, i64 count) {
    for (i64 i = 0; i < count; i += LANES) store(to + i, load(from + i, count - i));
}

INLINE float sum(vec v) {
    using quad = float __attribute__((vector_size(16)));
    quad total = read_unaligned<quad>(&v);
    UNROLL for (int i = 1; i < LANES / 4; i++) total += read_unaligned<quad>((float*)&v + 4 * i);
    return (total[0] + total[2]) + (total[1] + total[3]);
}

// e^x to 2e-7 relative for x <= 88, and exactly 0 below -87.
INLINE vec exp(vec x) {
    vec shifted = x * 1.44269504f + 0x1.8p23f, n = shifted - 0x1.8p23f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = splat(1.f / 720);
    for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
    return x < -87.f ? vec{} : series * (vec)(((uvec)shifted + 127) << 23);
}

INLINE vec tanh(vec x) {
    uvec sign = (uvec)x & 0x80000000;
    vec e = exp(-2.f * (vec)((uvec)x ^ sign));
    return (vec)((uvec)((1.f - e) / (1.f + e)) | sign);
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, ivec{__VA_ARGS__})
#endif

// Interleaves the lanes of a and b, starting at lane `I`.
template <int I> INLINE vec zip(vec a, vec b) {
#define PAIRS(n) I + n, I + n + LANES, I + n + 1, I + n + 1 + LANES
#if defined(__AVX512F__) || defined(EMULATE_AVX512)
    return SHUFFLE(a, b, PAIRS(0), PAIRS(2), PAIRS(4), PAIRS(6));
#elif defined(__AVX2__)
    return SHUFFLE(a, b, PAIRS(0), PAIRS(2));
#else
    return SHUFFLE(a, b, PAIRS(0));
#endif
#undef PAIRS
}

INLINE void transpose(vec (&rows)[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = zip<0>(rows[i], rows[i + LANES / 2]);
            next[2 * i + 1] = zip<LANES / 2>(rows[i], rows[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}
