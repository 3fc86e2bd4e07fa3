// Integer dot products of a weight's unsigned levels with a token's signed bytes, four to a lane.
#pragma once
#include "blocks.h"

#if defined(__AVX2__) || (defined(__aarch64__) && !defined(EMULATE_AVX512))
constexpr bool HAS_BYTE_DOT = true;
#else
constexpr bool HAS_BYTE_DOT = false;  // Such a build expands the weights to floats.
#endif

#if defined(__AVX512F__)
#define INTRINSIC(name, ...) _mm512_##name(__VA_ARGS__)
using int_register = __m512i;
#elif defined(__AVX2__)
#define INTRINSIC(name, ...) _mm256_##name(__VA_ARGS__)
using int_register = __m256i;
#endif

// Accumulates the dot products of at most eight pairs of vectors, which `step` counts from 0.
// No level may be above MaxLevel, and no byte may be -128.
template <int MaxLevel> struct ByteDot {
#if defined(__AVX512VNNI__)
    int_register total = {};

    INLINE void add(int, uvec levels, uvec bytes) {
        total = INTRINSIC(dpbusd_epi32, total, (int_register)levels, (int_register)bytes);
    }

    INLINE vec result() const { return (vec)INTRINSIC(cvtepi32_ps, total); }
#elif defined(__AVX2__)
    // Sums stay in 16 bits for as long as they cannot overflow. With levels of 8 bits even a single
    // step could, so those are split into two nibbles.
    static constexpr bool SPLITS_NIBBLES = MaxLevel == 255;
    static constexpr int STEPS_IN_16_BITS = SPLITS_NIBBLES ? 8 : 32767 / (2 * 127 * MaxLevel);
    int_register total = {};      // It has lanes of 32 bits.
    int_register low_sums = {};   // These have lanes of 16 bits.
    int_register high_sums = {};

    static INLINE int_register add_products(int_register sums, uvec levels, uvec bytes) {
        int_register products = INTRINSIC(maddubs_epi16, (int_register)levels, (int_register)bytes);
        return INTRINSIC(add_epi16, sums, products);
    }

    // Adds each pair of 16-bit sums, times `factor`, to a 32-bit one.
    static INLINE int_register add_widened(int_register wide, int_register narrow, int factor) {
        int_register widened = INTRINSIC(madd_epi16, narrow, INTRINSIC(set1_epi16, factor));
        return INTRINSIC(add_epi32, wide, widened);
    }

    INLINE void add(int step, uvec levels, uvec bytes) {
        if (step && step % STEPS_IN_16_BITS == 0) {
            total = add_widened(total, low_sums, 1);
            low_sums = int_register{};
        }
        low_sums = add_products(low_sums, SPLITS_NIBBLES ? levels & 0x0f0f0f0f : levels, bytes);
        if (SPLITS_NIBBLES) high_sums = add_products(high_sums, levels >> 4 & 0x0f0f0f0f, bytes);
    }

    INLINE vec result() const {
        int_register with_high = SPLITS_NIBBLES ? add_widened(total, high_sums, 16) : total;
        return (vec)INTRINSIC(cvtepi32_ps, add_widened(with_high, low_sums, 1));
    }
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    int32x4_t total = {};

    // Arm multiplies only signed bytes, so a level's top bit counts as -128. It is put right apart.
    INLINE void add(int, uvec levels, uvec bytes) {
        total = add_products(total, (int8x16_t)levels, (int8x16_t)bytes);
        if (MaxLevel < 128) return;
        int8x16_t top_bits = (int8x16_t)vshrq_n_u8((uint8x16_t)levels, 7);
        total += add_products(int32x4_t{}, top_bits, (int8x16_t)bytes) * 256;
    }

    static INLINE int32x4_t add_products(int32x4_t sums, int8x16_t a, int8x16_t b) {
#if defined(__ARM_FEATURE_DOTPROD)
        return vdotq_s32(sums, a, b);
#else
        int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
        return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
    }

    INLINE vec result() const { return (vec)vcvtq_f32_s32(total); }
#else
    // Without HAS_BYTE_DOT these are never called.
    void add(int, uvec, uvec) {}
    vec result() const { return vec{}; }
#endif
};

// Repeats the value of each block from `first_block` on four times, to match that block's lanes.
INLINE vec spread_over_blocks(vec8 values, int first_block) {
    uvec blocks = make_lanes([&](int lane) { return first_block + lane / 4; });
#if defined(__AVX512F__)
    return (vec)_mm512_permutexvar_ps((int_register)blocks, _mm512_castps256_ps512((__m256)values));
#elif defined(__AVX2__)
    // Crossing between the halves of a register is slow, so one crossing serves all of a run.
    __m256i even_then_odd = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
    __m256 sorted = _mm256_permutevar8x32_ps((__m256)values, even_then_odd);
    return (vec)_mm256_permutevar_ps(sorted, (int_register)(blocks / 2));
#else
    return (vec)make_lanes(
        [&](int lane) { return read_unaligned<uint32_t>((float*)&values + blocks[lane]); });
#endif
}
