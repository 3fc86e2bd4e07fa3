// GGUF's IQ formats, which look their levels up in a codebook. blocks.h says what formats provide.
//
// A codebook is the gguf package's, as signed bytes. An entry has the levels of 8 weights in IQ1
// and IQ2, of 4 in IQ3, and of one in IQ4. In IQ2 and IQ3 they are magnitudes, with signs apart.
#pragma once
#include <functional>

#include "blocks.h"

// Returns the entries for a vector of levels. index_of(n) is the index of the run's n-th entry.
template <class Entry, class IndexOf>
INLINE bvec look_up(const u8* codebook, int first_block, int half, IndexOf index_of) {
    constexpr int PER_HALF = HALF_BLOCK / sizeof(Entry);
    auto address = [&](int i) {
        int n = (2 * (first_block + i / PER_HALF) + half) * PER_HALF + i % PER_HALF;
        return (const Entry*)codebook + (size_t)index_of(n);
    };
    auto entry = [&](int i) { return read_unaligned<Entry>(address(i)); };
    // Broadcasts and blends take half the time of inserts. The gather instruction is slow on AMD,
    // and on Intel with the microcode against Downfall.
#if defined(__AVX512F__)
    // There are few mask registers, so the entries are blended in fours.
    auto four = [&](int first) {
        if constexpr (sizeof(Entry) == 8) {
            __m512i entries = _mm512_set1_epi64(entry(first));
            UNROLL for (int i = 1; i < 4; i++) {
                __m128i next = _mm_loadl_epi64((const __m128i*)address(first + i));
                entries = _mm512_mask_broadcastq_epi64(entries, 0x11 << i, next);
            }
            return entries;
        } else {
            __m512 entries = _mm512_set1_ps(*(const float*)address(first));
            UNROLL for (int i = 1; i < 4; i++) {
                __m128 next = _mm_load_ss((const float*)address(first + i));
                entries = _mm512_mask_broadcastss_ps(entries, 0x1111 << i, next);
            }
            return (__m512i)entries;
        }
    };
    if constexpr (sizeof(Entry) == 8) return (bvec)_mm512_mask_blend_epi64(0xf0, four(0), four(4));
    __m512i low = _mm512_mask_blend_epi32(0xf0f0, four(0), four(4));
    __m512i high = _mm512_mask_blend_epi32(0xf0f0, four(8), four(12));
    return (bvec)_mm512_mask_blend_epi64(0xf0, low, high);
#elif defined(__AVX2__)
    auto pair = [&](int i) {
        if constexpr (sizeof(Entry) == 8) return _mm256_set1_epi64x(entry(i));
        __m256i first = _mm256_set1_epi32(entry(2 * i));
        return _mm256_blend_epi32(first, _mm256_set1_epi32(entry(2 * i + 1)), 0xaa);
    };
    __m256i low = _mm256_blend_epi32(pair(0), pair(1), 0xcc);
    return (bvec)_mm256_blend_epi32(low, _mm256_blend_epi32(pair(2), pair(3), 0xcc), 0xf0);
#else
    typedef Entry Entries __attribute__((vector_size(sizeof(bvec))));
    Entries entries = {};
    UNROLL for (int i = 0; i < BLOCKS_PER_VEC * PER_HALF; i++) {
        entries[i] = entry(i);
    }
    return (bvec)entries;
#endif
}

// Indices whose high bits are stored apart. They are joined in vectors, and then read one by one.
template <int Count> struct JoinedIndices {
    uint32_t values[Count];

    // high_bits_of(i) gives the high bits of eight indices, from the i-th on.
    template <class HighBitsOf> INLINE JoinedIndices(const u8* low_bytes, HighBitsOf high_bits_of) {
        UNROLL for (int i = 0; i < Count; i += 8) {
            uvec8 joined = widen_u8x8(low_bytes + i) | high_bits_of(i) << 8;
            std::memcpy(values + i, &joined, sizeof joined);
        }
        // This keeps them in memory. The compiler would extract each from its register, slowly.
        asm("" : "+m"(values));
    }

    INLINE uint32_t operator()(int n) const { return values[n]; }
};

// Returns `zero_level` plus or minus each magnitude. `signs` has a bit for each weight of the run.
INLINE uvec with_signs(bvec magnitudes, const void* signs, int first_block, int half,
                       u8 zero_level) {
    auto address_of = [&](int block) { return (const u8*)signs + block / 4 * 16; };
    auto bit_of = [](int weight) { return weight % 128; };
#if defined(__AVX512F__)
    __m512i zero = _mm512_set1_epi8(zero_level);
    __m512i stored = _mm512_broadcast_i32x4(read_unaligned<__m128i>(address_of(first_block)));
    bvec bytes = make_bytes(first_block, half, [&](int weight) { return bit_of(weight) / 8; });
    bvec bits = make_bytes(first_block, half, [&](int weight) { return 1 << weight % 8; });
    __mmask64 is_negative =
        _mm512_test_epi8_mask(_mm512_shuffle_epi8(stored, (__m512i)bytes), (__m512i)bits);
    __m512i raised = (__m512i)(magnitudes + zero_level);
    return (uvec)_mm512_mask_sub_epi8(raised, is_negative, zero, (__m512i)magnitudes);
#else
    bvec is_negative = test_bits(first_block, half, address_of, bit_of);
    return (uvec)((magnitudes ^ is_negative) - is_negative + zero_level);
#endif
}

// Completes bytes of seven signs. An even number of each eight are negative.
INLINE uvec8 with_eighth_signs(uvec8 signs) {
    uvec8 parity = signs ^ signs << 4;
    parity ^= parity << 2;
    parity ^= parity << 1;
    return signs | (parity & 0x80808080);
}

// Returns the scales that small integers stand for: 1, 3, 5 and so on, times `factor`.
INLINE vec8 odd_scales(vec8 factor, uvec8 stored) { return factor * to_floats(2 * stored + 1); }

// Returns the 16 words at `from`, sorted into the even ones and the odd ones.
INLINE void deinterleave_words(uvec8 (&to)[2], const u8* from) {
    vec8 sorted[2];
    deinterleave(sorted, read_unaligned<vec8>(from), read_unaligned<vec8>(from + 32));
    to[0] = (uvec8)sorted[0];
    to[1] = (uvec8)sorted[1];
}

constexpr int IQ2_ZERO_LEVEL = 43;  // It is the codebooks' largest magnitude.

// These are IQ2_XXS and IQ3_XXS. A run is a float16 factor for the scales, a byte for each index,
// and a word for each block with four times seven signs and a 4-bit scale. In IQ2_XXS each word
// follows its block's indices, and in IQ3_XXS the words come last.
template <int Bits> struct XxsFormat : StoredRun {
    static constexpr int RUN_BYTES = 2 + 32 * Bits;
    static constexpr int ZERO_LEVEL = Bits == 2 ? IQ2_ZERO_LEVEL : 62;
    static constexpr int MAX_LEVEL = 2 * ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = false;

    uvec8 words = read_words();
    uvec8 signs = with_eighth_signs((words & 0x7f) | (words << 1 & 0x7f00) |
                                    (words << 2 & 0x7f0000) | (words << 3 & 0x7f000000));

    INLINE uvec8 read_words() const {
        if (Bits == 3) return read_unaligned<uvec8>(run + 66);
        uvec8 indices_and_words[2];
        deinterleave_words(indices_and_words, run + 2);
        return indices_and_words[1];
    }

    INLINE Scales scales() const {
        vec8 scale = odd_scales(load_f16x8(run, 0) * (Bits == 2 ? 0.125f : 0.25f), words >> 28);
        return block_scales(scale, scale * (float)ZERO_LEVEL);
    }

    INLINE uvec levels(int first_block, int half) const {
        using Entry = std::conditional_t<Bits == 2, uint64_t, uint32_t>;
        auto index_of = [&](int n) { return run[2 + (Bits == 2 ? n / 4 * 8 + n % 4 : n)]; };
        bvec magnitudes = look_up<Entry>(codebook, first_block, half, index_of);
        return with_signs(magnitudes, &signs, first_block, half, ZERO_LEVEL);
    }
};

// What IQ2_XS and IQ2_S share. A run starts with a float16 factor for the scales, and ends with
// a 4-bit scale for each half.
template <int RunBytes> struct Iq2Format : StoredRun {
    static constexpr int RUN_BYTES = RunBytes;
    static constexpr int MAX_LEVEL = 2 * IQ2_ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = true;

    INLINE Scales scales() const {
        vec8 factor = load_f16x8(run, 0) * 0.125f;
        uvec8 pairs = widen_u8x8(run + RUN_BYTES - 8);
        vec8 first = odd_scales(factor, pairs & 15);
        vec8 second = odd_scales(factor, pairs >> 4);
        constexpr float ZERO_LEVEL = IQ2_ZERO_LEVEL;
        return {{first, second}, {first * ZERO_LEVEL, second * ZERO_LEVEL}};
    }
};

// In between, each entry has 16 bits: a 9-bit index and seven signs.
struct IQ2_XS : Iq2Format<74> {
    uvec8 signs = read_signs();

    INLINE uvec8 read_signs() const {
        uvec8 halves[2];
        deinterleave_words(halves, run + 2);
        return with_eighth_signs((halves[0] >> 9 & 0x7f) | (halves[0] >> 17 & 0x7f00) |
                                 (halves[1] << 7 & 0x7f0000) | (halves[1] >> 1 & 0x7f000000));
    }

    INLINE uvec levels(int first_block, int half) const {
        auto index_of = [&](int n) { return read_unaligned<uint16_t>(run + 2 + 2 * n) & 511; };
        bvec magnitudes = look_up<uint64_t>(codebook, first_block, half, index_of);
        return with_signs(magnitudes, &signs, first_block, half, IQ2_ZERO_LEVEL);
    }
};

// In between are 32 bytes of indices, 32 of signs, and 8 with two high bits of each index.
struct IQ2_S : Iq2Format<82> {
    JoinedIndices<32> indices{run + 2,
                              [&](int i) { return bit_fields<2>(read_u32(run + 66 + i / 4)); }};

    INLINE uvec levels(int first_block, int half) const {
        bvec magnitudes = look_up<uint64_t>(codebook, first_block, half, std::cref(indices));
        return with_signs(magnitudes, run + 34, first_block, half, IQ2_ZERO_LEVEL);
    }
};

// A run is a float16 factor for the scales, 64 bytes of indices, 8 with the high bit of each index,
// 32 of signs, and a 4-bit scale for each block.
struct IQ3_S : StoredRun {
    static constexpr int RUN_BYTES = 110;
    static constexpr int ZERO_LEVEL = 15;
    static constexpr int MAX_LEVEL = 2 * ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = false;

    JoinedIndices<64> indices{run + 2,
                              [&](int i) { return bit_fields<1>(read_u32(run + 66 + i / 8)); }};

    INLINE Scales scales() const {
        vec8 scale = odd_scales(load_f16x8(run, 0), bit_fields<4>(read_u32(run + 106)));
        return block_scales(scale, scale * (float)ZERO_LEVEL);
    }

    INLINE uvec levels(int first_block, int half) const {
        bvec magnitudes = look_up<uint32_t>(codebook, first_block, half, std::cref(indices));
        return with_signs(magnitudes, run + 74, first_block, half, ZERO_LEVEL);
    }
};

// Returns the four lowest 3-bit fields of each of two 16-bit words.
INLINE uvec8 three_bit_fields(const u8* from) {
    return (uvec8{} + read_u32(from)) >> uvec8{0, 3, 6, 9, 16, 19, 22, 25} & 7;
}

// A run is a float16 factor for the scales, 32 bytes of indices, and 16 bits for each block. These
// are three high bits of each of its indices, a 3-bit scale, and whether the block's weights are
// lowered or raised by an eighth. The entries hold -1, 0 and 1.
struct IQ1_S : StoredRun {
    static constexpr int RUN_BYTES = 50;
    static constexpr int MAX_LEVEL = 2;
    static constexpr bool HAS_HALF_SCALES = false;

    JoinedIndices<32> indices{run + 2, [&](int i) { return three_bit_fields(run + 34 + i / 2); }};

    INLINE Scales scales() const {
        uvec8 words = widen_u16x8(run + 34);
        vec8 scale = odd_scales(load_f16x8(run, 0), words >> 12 & 7);
        return block_scales(scale, scale * (0.875f + 0.25f * to_floats(words >> 15)));
    }

    INLINE uvec levels(int first_block, int half) const {
        return (uvec)(look_up<uint64_t>(codebook, first_block, half, std::cref(indices)) + 1);
    }
};

// A run is 32 bytes of indices, a nibble for each with its three high bits and whether its weights
// are lowered, and four times 16 bits. Those are 3-bit scales for four halves, and a nibble of the
// scales' float16 factor. A level counts eighths.
struct IQ1_M : StoredRun {
    static constexpr int RUN_BYTES = 56;
    static constexpr int ZERO_LEVEL = 9;
    static constexpr int MAX_LEVEL = 2 * ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = true;

    JoinedIndices<32> indices{
        run, [&](int i) { return bit_fields<4>(read_u32(run + 32 + i / 2)) & 7; }};

    INLINE Scales scales() const {
        uint64_t words = read_u64(run + 48);
        uint16_t factor_bits = (words >> 12 & 0xf) | (words >> 24 & 0xf0) | (words >> 36 & 0xf00) |
                               (words >> 48 & 0xf000);
        vec8 factor = load_f16x8((const u8*)&factor_bits, 0) * 0.125f;
        return symmetric_half_scales(odd_scales(factor, three_bit_fields(run + 48)),
                                     odd_scales(factor, three_bit_fields(run + 52)), ZERO_LEVEL);
    }

    INLINE uvec levels(int first_block, int half) const {
        bvec entries = look_up<uint64_t>(codebook, first_block, half, std::cref(indices));
        auto address_of = [&](int) { return run + 32; };
        auto bit_of = [](int weight) { return weight / 8 * 4 + 3; };
        bvec is_lowered = test_bits(first_block, half, address_of, bit_of);
        return (uvec)(entries + 1) << 3 | (uvec)(~is_lowered & 2);
    }
};

// What IQ4_NL and IQ4_XS share. A block's indices are 16 bytes, whose low nibbles are its first
// half. They lie `BlockStride` apart, after a header.
template <int HeaderBytes, int BlockStride> struct Iq4Format : StoredRun {
    static constexpr int MAX_LEVEL = 255;
    static constexpr bool HAS_HALF_SCALES = false;

    INLINE uvec levels(int first_block, int half) const {
        uvec index_pairs = gather_halves(
            [&](int i) { return run + HeaderBytes + BlockStride * (first_block + i); });
        uvec table = gather_halves([&](int) { return codebook; }) ^ 0x80808080;
        return shuffle_bytes(table, index_pairs >> 4 * half & 0x0f0f0f0f);
    }
};

// A block is a float16 scale and its indices.
struct IQ4_NL : Iq4Format<2, 18> {
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * 18;

    INLINE Scales scales() const {
        vec8 scale = load_f16x8(run, 18);
        return block_scales(scale, scale * 128);
    }
};

// A run is a float16 factor for the scales, the high two bits and the low four of each block's
// scale, and the indices.
struct IQ4_XS : Iq4Format<8, 16> {
    static constexpr int RUN_BYTES = 136;

    INLINE Scales scales() const {
        uvec8 stored = bit_fields<4>(read_u32(run + 4)) | bit_fields<2>(read_u32(run + 2)) << 4;
        vec8 scale = load_f16x8(run, 0) * (to_floats(stored) - 32);
        return block_scales(scale, scale * 128);
    }
};
