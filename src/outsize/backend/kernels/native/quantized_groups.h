// The formats of safetensors that are stored as [outputs][inputs], with their scales apart.
//
// Along a row, a group is a power of two of at least 16 inputs, and a row starts with a whole one.
#pragma once
#include "blocks_fp4.h"
#include "quantized.h"

namespace {

constexpr int MAX_ROW_GROUPS = 65536 / HALF_BLOCK;  // This follows from MAX_INPUTS in library.py.

// Converts `count` scales to floats, and pads them with finite numbers to a multiple of 16 at most.
inline void widen_scales(float* to, const char* from, i64 dtype, i64 count) {
    if (dtype == E4M3) {
        for (i64 i = 0; i < count; i += 16) {
            char padded[16] = {};
            const void* bytes = from + i;
            if (i + 16 > count) bytes = std::memcpy(padded, bytes, count - i);
            widen_e4m3x16(bytes, to + i);
            UNROLL for (int v = 0; v < 16; v += LANES) {
                store(to + i + v, load(to + i + v) * E4M3_PER_F16);
            }
        }
    } else if (dtype == E8M0) {
        for (i64 i = 0; i < count; i++) {
            // The least exponent stands for a subnormal float.
            ((uint32_t*)to)[i] = std::max<uint32_t>((u8)from[i] << 23, 0x00400000);
        }
    } else {
        with_type(dtype, [&](auto type) { widen(to, (const decltype(type)*)from, count); });
    }
}

// The group of input k is k >> group_shift.
INLINE int group_shift(const Groups& groups) { return __builtin_ctzll(groups.inputs); }

// Writes the scales of the groups that hold `count` inputs of a row, from input k on. Returns how
// many those are.
inline i64 read_row_scales(const Groups& groups, i64 row, i64 k, i64 count, float* to) {
    if (!groups.scales) {
        to[0] = 1;
        return 1;
    }
    int shift = group_shift(groups);
    i64 first_group = k >> shift;
    i64 num_groups = ((k + count - 1) >> shift) - first_group + 1;
    i64 grid_row = groups.first_output + row;
    if (groups.outputs > 1) grid_row /= groups.outputs;
    constexpr int DTYPE_BYTES[] = {4, 2, 2, 1, 1};
    const char* from = groups.scales + grid_row * groups.scale_stride_bytes;
    widen_scales(to, from + first_group * DTYPE_BYTES[groups.scale_dtype], groups.scale_dtype,
                 num_groups);
    return num_groups;
}

// Gives each half of a run the number of its group. `numbers` starts with the run's first group.
INLINE void spread_over_halves(vec8 (&to)[2], const float* numbers, int shift) {
    vec8 first_eight = read_unaligned<vec8>(numbers);
    if (shift == 4) return deinterleave(to, first_eight, read_unaligned<vec8>(numbers + 8));
    uvec8 groups = uvec8{0, 1, 2, 3, 4, 5, 6, 7} >> (shift - 5);
#if defined(__AVX2__)
    to[0] = (vec8)_mm256_permutevar8x32_ps((__m256)first_eight, (__m256i)groups);
#else
    UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block++) {
        to[0][block] = numbers[groups[block]];
    }
#endif
    to[1] = to[0];
}

// Writes the Scales of each run in `count` inputs of a row, from input k on. A level is worth
// `unit` times its group's scale. Without zero points, which have `bits` bits, `zero_level` is 0.
__attribute__((noinline)) void read_run_scales(const Groups& groups, i64 row, i64 k, i64 count,
                                               int bits, float unit, float zero_level, Scales* to) {
    float scales[MAX_ROW_GROUPS + 16];
    float offsets[MAX_ROW_GROUPS + 16];
    int shift = group_shift(groups);
    i64 num_groups = read_row_scales(groups, row, k, count, scales);
    // A last run that is not whole reads past the row's groups.
    if (count % RUN) std::fill_n(scales + num_groups, 16, 0.f);
    if (groups.zeros) {
        i64 first_bit = (groups.first_output + row) * bits;
        auto* words = (const uint32_t*)(groups.zeros + first_bit / 32 * groups.zero_stride_bytes);
        words += k >> shift;
        for (i64 i = 0; i < num_groups; i++) {
            offsets[i] = scales[i] * (int)(words[i] >> first_bit % 32 & ((1 << bits) - 1));
        }
        if (count % RUN) std::fill_n(offsets + num_groups, 16, 0.f);
    }
    for (i64 i = 0; i < count; i += RUN, to++) {
        vec8 scale[2];
        spread_over_halves(scale, scales + (i >> shift), shift);
        *to = {{scale[0] * unit, scale[1] * unit},
               {scale[0] * (unit * zero_level), scale[1] * (unit * zero_level)}};
        if (groups.zeros) spread_over_halves(to->offset, offsets + (i >> shift), shift);
    }
}

// What these formats share. Their levels are in order, and Bits wide.
template <int Bits, bool IsFloat> struct GroupedFormat : StoredRun {
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = RUN * Bits / 8;
    static constexpr int MAX_LEVEL = IsFloat ? 2 * FP4_ZERO_LEVEL : (1 << Bits) - 1;
    static constexpr bool HAS_SCALES_APART = true;

    static INLINE void read_scales(const QuantizedWeight& weight, i64 row, i64 k, i64 count,
                                   Scales* to) {
        float unit = IsFloat ? 0.5f : 1;
        float zero_level = IsFloat ? FP4_ZERO_LEVEL : 1 << (Bits - 1);
        read_run_scales(weight.groups, row, k, count, Bits, unit, zero_level, to);
    }

    INLINE Scales scales() const { return *scales_apart; }
};

// Takes turns between `a` and `b`, over one half of each 16 of their bytes.
INLINE uvec zip_bytes(uvec a, uvec b, int half) {
#if defined(__AVX512F__)
    return (uvec)(half ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b)
                       : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
    return (uvec)(half ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)
                       : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (uvec)(half ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b)
                       : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
#else
    uvec indices = (uvec)make_bytes(0, 0, [&](int weight) { return 8 * half + weight % 16 / 2; });
    return (shuffle_bytes(a, indices) & 0x00ff00ff) | (shuffle_bytes(b, indices) & 0xff00ff00);
#endif
}

// These are INT4, MXFP4 and NVFP4. A byte has two weights, of which the first is its low nibble.
template <bool IsFloat, bool HasHalfScales> struct NibblesInOrder : GroupedFormat<4, IsFloat> {
    static constexpr bool HAS_HALF_SCALES = HasHalfScales;

    INLINE uvec levels(int first_block, int half) const {
        uvec pairs = read_unaligned<uvec>(this->run + HALF_BLOCK * first_block);
        uvec codes = zip_bytes(pairs & 0x0f0f0f0f, pairs >> 4 & 0x0f0f0f0f, half);
        return IsFloat ? fp4_levels(codes) : codes;
    }
};

// This is INT8. When it is packed into words, it has 128 added to it.
template <bool IsSigned> struct BytesInOrder : GroupedFormat<8, false> {
    static constexpr bool HAS_HALF_SCALES = false;

    INLINE uvec levels(int first_block, int half) const {
        uvec bytes = gather_halves(
            [&](int i) { return run + BLOCK * (first_block + i) + HALF_BLOCK * half; });
        return IsSigned ? bytes ^ 0x80808080 : bytes;
    }
};

}  // namespace
