// Decodes GGUF's block formats into one common form.
//
// A row is a series of runs of 256 weights, and a run is eight blocks of 32, each in two halves of
// 16. Every weight is scale * level - offset, where the level is an unsigned byte.
//
// Each format is a struct with these members:
// - STORED_BLOCK: the weights in one of GGUF's own blocks, which is 32 or a whole run
// - RUN_BYTES: the stored size of a run
// - MAX_LEVEL: the largest level
// - HAS_HALF_SCALES: whether the two halves of a block have different scales
// - scales(run): the scales and offsets of a run
// - levels(run, first_block, half): a vector with that half's levels from BLOCKS_PER_VEC blocks
#pragma once
#include "simd.h"

constexpr int RUN = 256;
constexpr int BLOCK = 32;
constexpr int HALF_BLOCK = 16;
constexpr int BLOCKS_PER_RUN = RUN / BLOCK;
constexpr int BLOCKS_PER_VEC = LANES / 4;

using u8 = uint8_t;
using vec8 = float __attribute__((vector_size(32)));  // It has a lane for each block of a run.

// Index 0 is for the first half of each block, and index 1 for the second.
struct Scales {
    vec8 scale[2];
    vec8 offset[2];
};

// Returns a vector with 16 bytes from address_of(i), for each i below BLOCKS_PER_VEC.
template <class AddressOf> INLINE uvec gather_halves(AddressOf address_of) {
#if defined(__AVX512F__)
    __m512i bytes = _mm512_castsi128_si512(read_unaligned<__m128i>(address_of(0)));
    bytes = _mm512_inserti32x4(bytes, read_unaligned<__m128i>(address_of(1)), 1);
    bytes = _mm512_inserti32x4(bytes, read_unaligned<__m128i>(address_of(2)), 2);
    return (uvec)_mm512_inserti32x4(bytes, read_unaligned<__m128i>(address_of(3)), 3);
#elif defined(__AVX2__)
    return (uvec)_mm256_set_m128i(read_unaligned<__m128i>(address_of(1)),
                                  read_unaligned<__m128i>(address_of(0)));
#else
    uvec bytes;
    for (int i = 0; i < BLOCKS_PER_VEC; i++) {
        std::memcpy((char*)&bytes + HALF_BLOCK * i, address_of(i), HALF_BLOCK);
    }
    return bytes;
#endif
}

// Returns a vector with value_of(lane) in each lane.
template <class ValueOf> INLINE uvec make_lanes(ValueOf value_of) {
    uvec values = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        values[lane] = value_of(lane);
    }
    return values;
}

// For each block, takes `Bits` bits of the 16 bytes at address_of(block), from shift_of(block) up.
template <int Bits, class AddressOf, class ShiftOf>
INLINE uvec gather_bit_fields(int first_block, AddressOf address_of, ShiftOf shift_of) {
    constexpr int MASK = 0x01010101 * ((1 << Bits) - 1);
    uvec bytes = gather_halves([&](int i) { return address_of(first_block + i); });
    uvec shifts = make_lanes([&](int lane) { return shift_of(first_block + lane / 4); });
    return bytes >> shifts & MASK;
}

// Loads eight float16 values that lie `stride` bytes apart. A stride of 0 repeats one value.
INLINE vec8 load_f16x8(const u8* from, int stride) {
    auto at = [&](int i) { return read_unaligned<int16_t>(from + i * stride); };
#if defined(__AVX2__)
    __m128i bits = stride ? _mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))
                          : _mm_set1_epi16(at(0));
    return (vec8)_mm256_cvtph_ps(bits);
#else
    f16 stored[16] = {};
    float widened[16];
    for (int i = 0; i < 8; i++) {
        stored[i].bits = at(i);
    }
    widen(widened, stored, 8);
    return read_unaligned<vec8>(widened);
#endif
}

// Converts eight signed bytes to floats.
INLINE vec8 widen_i8x8(uint64_t bytes) {
#if defined(__AVX2__)
    return (vec8)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
#else
    using i8x8 = int8_t __attribute__((vector_size(8)));
    return __builtin_convertvector(read_unaligned<i8x8>(&bytes), vec8);
#endif
}

// Takes a number for each of a run's 16 halves, in order, and sorts them into those of the blocks'
// first halves and those of their second.
INLINE void deinterleave(vec8 (&to)[2], vec8 first_eight, vec8 last_eight) {
#if defined(__clang__)
    to[0] = __builtin_shufflevector(first_eight, last_eight, 0, 2, 4, 6, 8, 10, 12, 14);
    to[1] = __builtin_shufflevector(first_eight, last_eight, 1, 3, 5, 7, 9, 11, 13, 15);
#else
    using indices = int32_t __attribute__((vector_size(32)));
    to[0] = __builtin_shuffle(first_eight, last_eight, indices{0, 2, 4, 6, 8, 10, 12, 14});
    to[1] = __builtin_shuffle(first_eight, last_eight, indices{1, 3, 5, 7, 9, 11, 13, 15});
#endif
}

// Returns the scales of a format in which both halves of a block share theirs.
INLINE Scales block_scales(vec8 scale, vec8 offset) { return {{scale, scale}, {offset, offset}}; }

// Returns the scales of a format that has one for each half, and in which `zero_level` means 0.
INLINE Scales symmetric_half_scales(vec8 first_eight, vec8 last_eight, float zero_level) {
    Scales scales;
    deinterleave(scales.scale, first_eight, last_eight);
    scales.offset[0] = scales.scale[0] * zero_level;
    scales.offset[1] = scales.scale[1] * zero_level;
    return scales;
}

constexpr uint64_t EACH_BYTE = 0x0101010101010101;

INLINE uint64_t read_u64(const u8* from) { return read_unaligned<uint64_t>(from); }

// A block is a float16 scale and 32 signed bytes.
struct Q8_0 {
    static constexpr int BLOCK_BYTES = 34;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = 255;
    static constexpr bool HAS_HALF_SCALES = false;

    static INLINE Scales scales(const u8* run) {
        vec8 scale = load_f16x8(run, BLOCK_BYTES);
        return block_scales(scale, scale * 128);
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        uvec signed_levels = gather_halves(
            [&](int i) { return run + BLOCK_BYTES * (first_block + i) + 2 + HALF_BLOCK * half; });
        return signed_levels ^ 0x80808080;
    }
};

// These are Q4_0, Q4_1, Q5_0 and Q5_1. A block is a float16 scale, perhaps a float16 minimum,
// perhaps 4 bytes of fifth bits, and 16 bytes whose low nibbles are its first half.
template <int Bits, bool HasMinimum> struct NibbleFormat {
    static constexpr int HEADER_BYTES = HasMinimum ? 4 : 2;
    static constexpr int BLOCK_BYTES = HEADER_BYTES + 4 * Bits;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = (1 << Bits) - 1;
    static constexpr bool HAS_HALF_SCALES = false;

    static INLINE Scales scales(const u8* run) {
        vec8 scale = load_f16x8(run, BLOCK_BYTES);
        constexpr float ZERO_LEVEL = 1 << (Bits - 1);
        vec8 offset = HasMinimum ? -load_f16x8(run + 2, BLOCK_BYTES) : scale * ZERO_LEVEL;
        return block_scales(scale, offset);
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        uvec nibble_pairs =
            gather_halves([&](int i) { return run + BLOCK_BYTES * (first_block + i + 1) - 16; });
        uvec low_bits = nibble_pairs >> 4 * half & 0x0f0f0f0f;
        if constexpr (Bits == 4) return low_bits;

        // Each block's word of fifth bits is copied to all four of that block's lanes.
        uvec words = gather_halves(
            [&](int i) { return run + BLOCK_BYTES * (first_block + i) + HEADER_BYTES; });
#if defined(__clang__)
        words = make_lanes([&](int lane) { return words[lane & ~3]; });
#else
        words = __builtin_shuffle(words, make_lanes([](int lane) { return lane & ~3; }));
#endif
        uvec shifts = make_lanes([&](int lane) { return HALF_BLOCK * half + lane % 4 * 4; });
        uvec fifth_bits = words >> shifts & 15;
        // The multiplication moves each of a lane's four bits to bit 4 of its own byte.
        return low_bits | (fifth_bits * 0x02040810 & 0x10101010);
    }
};

// A block is an 8-bit exponent and 32 four-bit floats. A level is twice such a float, plus 12.
struct MXFP4 {
    static constexpr int BLOCK_BYTES = 17;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = 24;
    static constexpr bool HAS_HALF_SCALES = false;

    static INLINE Scales scales(const u8* run) {
        // These are the bits of half the scale, which is subnormal for the two least exponents.
        uint32_t bits[BLOCKS_PER_RUN];
        UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block++) {
            u8 exponent = run[BLOCK_BYTES * block];
            bits[block] = exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23;
        }
        vec8 scale = read_unaligned<vec8>(bits);
        return block_scales(scale, scale * 12);
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        static constexpr u8 LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};
        uvec code_pairs =
            gather_halves([&](int i) { return run + BLOCK_BYTES * (first_block + i) + 1; });
        uvec codes = code_pairs >> 4 * half & 0x0f0f0f0f;
#if defined(__AVX512F__)
        uvec table = gather_halves([](int) { return LEVELS; });
        return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__)
        uvec table = gather_halves([](int) { return LEVELS; });
        return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#else
        u8* bytes = (u8*)&codes;
        for (int i = 0; i < 4 * LANES; i++) {
            bytes[i] = LEVELS[bytes[i]];
        }
        return codes;
#endif
    }
};

// Reads a K format's 64 bytes of two-bit fields, in which each 32 bytes hold four blocks.
INLINE uvec two_bit_fields(const u8* from, int first_block, int half) {
    auto address_of = [&](int block) { return from + block / 4 * 32 + HALF_BLOCK * half; };
    return gather_bit_fields<2>(first_block, address_of, [](int block) { return block % 4 * 2; });
}

// Reads a K format's 32 bytes of one-bit fields, which hold all eight blocks.
INLINE uvec one_bit_fields(const u8* from, int first_block, int half) {
    auto address_of = [&](int) { return from + HALF_BLOCK * half; };
    return gather_bit_fields<1>(first_block, address_of, [](int block) { return block; });
}

// A run is 16 bytes with a 4-bit scale and minimum for each half, 64 bytes of levels, and a float16
// factor each for the scales and for the minimums.
struct Q2_K {
    static constexpr int STORED_BLOCK = RUN;
    static constexpr int RUN_BYTES = 84;
    static constexpr int MAX_LEVEL = 3;
    static constexpr bool HAS_HALF_SCALES = true;

    static INLINE Scales scales(const u8* run) {
        auto nibbles = [&](int first_byte, int shift) {
            return widen_i8x8(read_u64(run + first_byte) >> shift & 15 * EACH_BYTE);
        };
        vec8 scale_factor = load_f16x8(run + 80, 0);
        vec8 minimum_factor = load_f16x8(run + 82, 0);
        Scales result;
        deinterleave(result.scale, scale_factor * nibbles(0, 0), scale_factor * nibbles(8, 0));
        deinterleave(result.offset, minimum_factor * nibbles(0, 4), minimum_factor * nibbles(8, 4));
        return result;
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        return two_bit_fields(run + 16, first_block, half);
    }
};

// A run is 32 bytes of third bits, 64 bytes of low bits, 12 bytes with a 6-bit scale for each half,
// and a float16 factor for those scales.
struct Q3_K {
    static constexpr int STORED_BLOCK = RUN;
    static constexpr int RUN_BYTES = 110;
    static constexpr int MAX_LEVEL = 7;
    static constexpr bool HAS_HALF_SCALES = true;

    static INLINE Scales scales(const u8* run) {
        uint64_t low_nibbles = read_u64(run + 96);
        uint64_t high_pairs = read_unaligned<uint32_t>(run + 104);
        high_pairs |= high_pairs >> 2 << 32;
        auto six_bits = [&](int shift) {
            uint64_t low = low_nibbles >> shift & 15 * EACH_BYTE;
            uint64_t high = high_pairs >> shift & 3 * EACH_BYTE;
            return widen_i8x8(low | high << 4);
        };
        vec8 factor = load_f16x8(run + 108, 0);
        return symmetric_half_scales(factor * (six_bits(0) - 32), factor * (six_bits(4) - 32), 4);
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        uvec low_bits = two_bit_fields(run + 32, first_block, half);
        return low_bits | one_bit_fields(run, first_block, half) << 2;
    }
};

// These are Q4_K and Q5_K. A run is a float16 factor each for the scales and for the minimums,
// 12 bytes with a 6-bit scale and minimum for each block, perhaps 32 bytes of fifth bits, and
// 128 bytes of nibbles.
template <int Bits> struct NibbleKFormat {
    static constexpr int STORED_BLOCK = RUN;
    static constexpr int RUN_BYTES = 16 + 32 * Bits;
    static constexpr int MAX_LEVEL = (1 << Bits) - 1;
    static constexpr bool HAS_HALF_SCALES = false;

    static INLINE Scales scales(const u8* run) {
        uint64_t shared_nibbles = read_unaligned<uint32_t>(run + 12);
        auto six_bits = [&](int first_byte, int shift) {
            uint64_t bytes = read_unaligned<uint32_t>(run + first_byte);
            uint64_t first_four = bytes & 0x3f3f3f3f;
            uint64_t last_four = (shared_nibbles >> shift & 0x0f0f0f0f) | (bytes >> 2 & 0x30303030);
            return widen_i8x8(first_four | last_four << 32);
        };
        return block_scales(load_f16x8(run, 0) * six_bits(4, 0),
                            load_f16x8(run + 2, 0) * six_bits(8, 4));
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        auto address_of = [&](int block) {
            return run + RUN_BYTES - 128 + block / 2 * 32 + HALF_BLOCK * half;
        };
        auto shift_of = [](int block) { return block % 2 * 4; };
        uvec low_bits = gather_bit_fields<4>(first_block, address_of, shift_of);
        return Bits == 4 ? low_bits : low_bits | one_bit_fields(run + 16, first_block, half) << 4;
    }
};

// A run is 128 bytes of nibbles, 64 bytes of high bits, a signed byte of scale for each half, and a
// float16 factor for those scales.
struct Q6_K {
    static constexpr int STORED_BLOCK = RUN;
    static constexpr int RUN_BYTES = 210;
    static constexpr int MAX_LEVEL = 63;
    static constexpr bool HAS_HALF_SCALES = true;

    static INLINE Scales scales(const u8* run) {
        vec8 factor = load_f16x8(run + 208, 0);
        return symmetric_half_scales(factor * widen_i8x8(read_u64(run + 192)),
                                     factor * widen_i8x8(read_u64(run + 200)), 32);
    }

    static INLINE uvec levels(const u8* run, int first_block, int half) {
        auto address_of = [&](int block) {
            return run + block / 4 * 64 + block % 2 * 32 + HALF_BLOCK * half;
        };
        auto shift_of = [](int block) { return block % 4 / 2 * 4; };
        uvec low_bits = gather_bit_fields<4>(first_block, address_of, shift_of);
        return low_bits | two_bit_fields(run + 128, first_block, half) << 4;
    }
};

// Calls `body` with a value of the format's struct. The codes are FORMAT_CODES in library.py.
template <class Body> INLINE void with_format(i64 code, Body body) {
    switch (code) {
        case 0: return body(Q8_0{});
        case 1: return body(NibbleFormat<4, false>{});
        case 2: return body(NibbleFormat<4, true>{});
        case 3: return body(NibbleFormat<5, false>{});
        case 4: return body(NibbleFormat<5, true>{});
        case 5: return body(MXFP4{});
        case 6: return body(Q2_K{});
        case 7: return body(Q3_K{});
        case 8: return body(NibbleKFormat<4>{});
        case 9: return body(NibbleKFormat<5>{});
        case 10: return body(Q6_K{});
    }
}
