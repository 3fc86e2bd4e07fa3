// The common form that every quantized format is decoded to, and the tools for decoding.
//
// A row is a series of runs of 256 weights, and a run is eight blocks of 32, each in two halves of
// 16. Every weight is scale * level - offset, where the level is an unsigned byte.
//
// Each format is a struct that derives from StoredRun, and adds these members:
// - RUN_BYTES: the stored size of a run
// - MAX_LEVEL: the largest level
// - HAS_HALF_SCALES: whether the two halves of a block have different scales
// - scales(): the run's scales and offsets
// - levels(first_block, half): a vector with that half's levels from BLOCKS_PER_VEC blocks
#pragma once
#include "simd.h"

constexpr int RUN = 256;
constexpr int BLOCK = 32;
constexpr int HALF_BLOCK = 16;
constexpr int BLOCKS_PER_RUN = RUN / BLOCK;
constexpr int BLOCKS_PER_VEC = LANES / 4;

using u8 = uint8_t;
using vec8 = float __attribute__((vector_size(32)));  // It has a lane for each block of a run.
using uvec8 = uint32_t __attribute__((vector_size(32)));
using bvec = u8 __attribute__((vector_size(LANES * 4)));

// Index 0 is for the first half of each block, and index 1 for the second.
struct Scales {
    vec8 scale[2];
    vec8 offset[2];
};

// A run as it is stored. A format may redefine the constants.
struct StoredRun {
    // A row ends on a multiple of so many weights.
    static constexpr int STORED_BLOCK = RUN;
    // Up to so many tokens get a kernel of their own, which decodes in registers. It is 0, 1 or 4.
    // For more, a row is unpacked into L1 first, by code that takes far less time to compile.
    static constexpr int FUSED_TOKENS = 1;
    // Whether the scales are in a tensor of their own, as quantized_groups.h describes.
    static constexpr bool HAS_SCALES_APART = false;

    const u8* run;
    const u8* codebook;          // This is for the IQ formats.
    const Scales* scales_apart;  // This is for the formats with HAS_SCALES_APART.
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

// Returns a vector with byte_of(weight) for each weight that levels(first_block, half) gives.
template <class ByteOf> INLINE bvec make_bytes(int first_block, int half, ByteOf byte_of) {
    return (bvec)make_lanes([&](int lane) {
        int weight = (first_block + lane / 4) * BLOCK + half * HALF_BLOCK + lane % 4 * 4;
        return byte_of(weight) | byte_of(weight + 1) << 8 | byte_of(weight + 2) << 16 |
               (uint32_t)byte_of(weight + 3) << 24;
    });
}

// Replaces each index, which is below 16, with that byte of the same 16 bytes of `table`.
INLINE uvec shuffle_bytes(uvec table, uvec indices) {
#if defined(__AVX512F__)
    return (uvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
    return (uvec)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__) && !defined(EMULATE_AVX512)
    return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    u8* bytes = (u8*)&indices;
#pragma GCC unroll 1
    for (int i = 0; i < 4 * LANES; i++) {
        bytes[i] = ((u8*)&table)[i / 16 * 16 + bytes[i]];
    }
    return indices;
#endif
}

// Gives each weight a byte of all ones if bit_of(weight) is set in the 16 bytes at
// address_of(block), and of zeros otherwise.
template <class AddressOf, class BitOf>
INLINE bvec test_bits(int first_block, int half, AddressOf address_of, BitOf bit_of) {
    uvec stored = gather_halves([&](int i) { return address_of(first_block + i); });
    bvec indices = make_bytes(first_block, half, [&](int weight) { return bit_of(weight) / 8; });
    bvec masks = make_bytes(first_block, half, [&](int weight) { return 1 << bit_of(weight) % 8; });
    return (bvec)(((bvec)shuffle_bytes(stored, (uvec)indices) & masks) == masks);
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

// Converts eight unsigned bytes to words.
INLINE uvec8 widen_u8x8(const u8* from) {
#if defined(__AVX2__)
    return (uvec8)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
    using u8x8 = u8 __attribute__((vector_size(8)));
    return __builtin_convertvector(read_unaligned<u8x8>(from), uvec8);
#endif
}

// Converts eight unsigned 16-bit numbers to words.
INLINE uvec8 widen_u16x8(const u8* from) {
#if defined(__AVX2__)
    return (uvec8)_mm256_cvtepu16_epi32(read_unaligned<__m128i>(from));
#else
    using u16x8 = uint16_t __attribute__((vector_size(16)));
    return __builtin_convertvector(read_unaligned<u16x8>(from), uvec8);
#endif
}

// Converts words below 2^31 to floats.
INLINE vec8 to_floats(uvec8 words) {
    using ivec8 = int32_t __attribute__((vector_size(32)));
    return __builtin_convertvector((ivec8)words, vec8);
}

// Returns the eight lowest fields of a word.
template <int Bits> INLINE uvec8 bit_fields(uint32_t word) {
    return (uvec8{} + word) >> uvec8{0, 1, 2, 3, 4, 5, 6, 7} * Bits & ((1 << Bits) - 1);
}

// An E4M3 float that is moved up by seven bits is a float16 that is so many times too small.
constexpr float E4M3_PER_F16 = 256;

// Converts 16 E4M3 floats, and divides them by E4M3_PER_F16. NaN is read as 480.
INLINE void widen_e4m3x16(const void* from, float* to) {
    using i16x16 = int16_t __attribute__((vector_size(32)));
#if defined(__AVX2__)
    i16x16 bits = (i16x16)_mm256_cvtepi8_epi16(read_unaligned<__m128i>(from));
#else
    using i8x16 = int8_t __attribute__((vector_size(16)));
    i16x16 bits = __builtin_convertvector(read_unaligned<i8x16>(from), i16x16);
#endif
    bits = bits * 128 & ~0x4000;  // The sign was in both of the top two bits.
    UNROLL for (int i = 0; i < 16; i += LANES) {
        store(to + i, load((const f16*)&bits + i));
    }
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

INLINE uint32_t read_u32(const u8* from) { return read_unaligned<uint32_t>(from); }
INLINE uint64_t read_u64(const u8* from) { return read_unaligned<uint64_t>(from); }
