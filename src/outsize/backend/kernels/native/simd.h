// One set of vector types and operations for every instruction set. The kernels are written in
// these, and are compiled once for each set.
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
#define FLATTEN __attribute__((flatten))  // This inlines everything that it calls, lambdas too.
#define UNROLL _Pragma("GCC unroll 16")

// LANES is the number of floats in a vector. EMULATE_AVX512 builds AVX-512's shapes from portable
// code, so that any machine can test them.
#if defined(__AVX512F__) || defined(EMULATE_AVX512)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif

constexpr int CACHE_LINE_BYTES = 64;

// Each vector type has LANES values. A cast between those of one size keeps the bits.
using i64 = int64_t;
using vec = float __attribute__((vector_size(LANES * 4)));
using ivec = int32_t __attribute__((vector_size(LANES * 4)));
using uvec = uint32_t __attribute__((vector_size(LANES * 4)));
using u16vec = uint16_t __attribute__((vector_size(LANES * 2)));

struct bf16 {
    uint16_t bits;
};

struct f16 {
    uint16_t bits;
};

// These are mirrored in library.py.
enum Dtype : i64 { FLOAT32, BFLOAT16, FLOAT16 };

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body> INLINE void with_type(i64 dtype, Body body) {
    if (dtype == FLOAT32) {
        body(float{});
    } else if (dtype == BFLOAT16) {
        body(bf16{});
    } else {
        body(f16{});
    }
}

constexpr i64 ceil_div(i64 dividend, i64 divisor) { return (dividend + divisor - 1) / divisor; }
constexpr i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }

template <class T> INLINE T read_unaligned(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

// Prefetches into L2. Requests for L1 have few buffers, and hold up the loads behind them.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Returns a vector with `value` in every lane.
INLINE vec splat(float value) { return value - vec{}; }

INLINE vec select(ivec mask, vec if_true, vec if_false) {
    return (vec)((mask & (ivec)if_true) | (~mask & (ivec)if_false));
}

INLINE vec max(vec a, vec b) { return a > b ? a : b; }

// Loads 16 bits into the low half of each lane.
INLINE uvec load_u16(const void* from) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32(read_unaligned<__m256i>(from));
#elif defined(__AVX2__)
    return (uvec)_mm256_cvtepu16_epi32(read_unaligned<__m128i>(from));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (uvec)vmovl_u16(read_unaligned<uint16x4_t>(from));
#else
    return __builtin_convertvector(read_unaligned<u16vec>(from), uvec);
#endif
}

// Stores the low half of each lane. The high half must be zero.
INLINE void store_u16(void* to, uvec values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    __m128i narrowed = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                        _mm256_extracti128_si256((__m256i)values, 1));
#else
    u16vec narrowed = __builtin_convertvector(values, u16vec);
#endif
    std::memcpy(to, &narrowed, sizeof narrowed);
}

// Each `load` reads LANES values of one dtype, and converts them to floats.
INLINE vec load(const float* from) { return read_unaligned<vec>(from); }

INLINE vec load(const bf16* from) { return (vec)(load_u16(from) << 16); }

INLINE vec load(const f16* from) {
#if defined(__AVX512F__)
    return (vec)_mm512_cvtph_ps(read_unaligned<__m256i>(from));
#elif defined(__AVX2__)
    return (vec)_mm256_cvtph_ps(read_unaligned<__m128i>(from));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (vec)vcvt_f32_f16(read_unaligned<float16x4_t>(from));
#else
    uvec bits = load_u16(from);
    uvec magnitude = (bits & 0x7fff) << 13;
    ivec is_inf_or_nan = (ivec)magnitude >= 0x0f800000;
    // Multiplying by 2^112 corrects the exponent's bias.
    vec value = select(is_inf_or_nan, (vec)(magnitude | 0x7f800000), (vec)magnitude * 0x1p112f);
    uvec sign = (bits & 0x8000) << 16;
    return (vec)((uvec)value | sign);
#endif
}

// Each `store` rounds LANES floats to one dtype, with ties to even, and writes them.
INLINE void store(float* to, vec values) { std::memcpy(to, &values, sizeof values); }

INLINE void store(bf16* to, vec values) {
    uvec bits = (uvec)values;
    uvec rounded = bits + 0x7fff + (bits >> 16 & 1);
    ivec is_number = values == values;
    store_u16(to, (uvec)select(is_number, (vec)rounded, splat(NAN)) >> 16);
}

INLINE void store(f16* to, vec values) {
#if defined(__AVX512F__)
    _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph((__m512)values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
    _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph((__m256)values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)values)));
#else
    constexpr uint32_t INFINITY_BITS = 0x7c00;
    constexpr uint32_t NAN_BITS = 0x7e00;
    uvec magnitude = (uvec)values & 0x7fffffff;
    uvec subnormal = (uvec)((vec)magnitude + 0.5f) - 0x3f000000;  // The addition rounds at 2^-24.
    uvec normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    vec result = select((ivec)magnitude < 0x38800000, (vec)subnormal, (vec)normal);
    result = select((ivec)magnitude >= 0x47800000, (vec)(uvec{} + INFINITY_BITS), result);
    result = select(values == values, result, (vec)(uvec{} + NAN_BITS));
    uvec sign = (uvec)values >> 16 & 0x8000;
    store_u16(to, (uvec)result | sign);
#endif
}

// Reads min(count, LANES) values. The other lanes are zero.
template <class T> INLINE vec load(const T* from, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    T padded[LANES] = {};
    if (count > 0) std::memcpy(padded, from, count * sizeof(T));
    return load(padded);
}

// Writes min(count, LANES) values.
template <class T> INLINE void store(T* to, vec values, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, values);
    T padded[LANES];
    store(padded, values);
    if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

// Converts `count` values to floats, and pads them with zeros to a multiple of LANES.
template <class T> INLINE void widen(float* to, const T* from, i64 count) {
    for (i64 i = 0; i < count; i += LANES) {
        store(to + i, load(from + i, count - i));
    }
}

INLINE float sum_lanes(vec values) {
    using vec4 = float __attribute__((vector_size(16)));
    vec4 total = read_unaligned<vec4>(&values);
    UNROLL for (int i = 1; i < LANES / 4; i++) {
        total += read_unaligned<vec4>((float*)&values + 4 * i);
    }
    return (total[0] + total[2]) + (total[1] + total[3]);
}

// Adding this to a small float rounds it to a whole number, which lands in the low bits.
constexpr float ROUNDING_BIAS = 0x1.8p23f;

// Returns e^x, within a relative error of 2e-7 for x <= 88, and exactly 0 below -87.
INLINE vec exp(vec x) {
    // This writes x as n * ln(2) + remainder. ln(2) is in two parts, which loses fewer digits.
    constexpr float LOG2_E = 1.44269504f;
    vec biased_n = x * LOG2_E + ROUNDING_BIAS;
    vec n = biased_n - ROUNDING_BIAS;
    vec remainder = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = splat(1.f / 720);
    for (float coefficient : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
        series = series * remainder + coefficient;
    }
    vec two_to_the_n = (vec)(((uvec)biased_n + 127) << 23);
    return x < -87.f ? vec{} : series * two_to_the_n;
}

INLINE vec tanh(vec x) {
    uvec sign = (uvec)x & 0x80000000;
    vec magnitude = (vec)((uvec)x ^ sign);
    vec decay = exp(-2.f * magnitude);
    return (vec)((uvec)((1.f - decay) / (1.f + decay)) | sign);
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, ivec{__VA_ARGS__})
#endif

// Returns a[First], b[First], a[First + 1], b[First + 1], and so on.
template <int First> INLINE vec interleave(vec a, vec b) {
#define TWO_PAIRS(n) First + n, First + n + LANES, First + n + 1, First + n + 1 + LANES
#if defined(__AVX512F__) || defined(EMULATE_AVX512)
    return SHUFFLE(a, b, TWO_PAIRS(0), TWO_PAIRS(2), TWO_PAIRS(4), TWO_PAIRS(6));
#elif defined(__AVX2__)
    return SHUFFLE(a, b, TWO_PAIRS(0), TWO_PAIRS(2));
#else
    return SHUFFLE(a, b, TWO_PAIRS(0));
#endif
#undef TWO_PAIRS
}

// Transposes a square of floats in place, in log2(LANES) rounds of interleaving.
INLINE void transpose(vec (&rows)[LANES]) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2]);
            next[2 * i + 1] = interleave<LANES / 2>(rows[i], rows[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) {
            rows[i] = next[i];
        }
    }
}
