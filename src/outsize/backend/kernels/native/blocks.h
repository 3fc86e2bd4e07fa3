// GGUF's block formats, as runs of 256 unsigned levels in eight blocks, where value = scale * level - offset.
//
// A format's levels(run, first, half) is a vector with 16 levels from each of QUADS blocks, from block `first` on.
#pragma once
#include "simd.h"

constexpr int RUN = 256, QUADS = LANES / 4;
using u8 = uint8_t;
using octet = float __attribute__((vector_size(32)));  // a lane for each block of a run

// Of the first and last 16 levels of each block. They differ only in formats with HALVES.
struct Scales { octet scale[2], offset[2]; };

// 16 bytes from each at(i).
template <class At> INLINE uvec quads(At at) {
#if defined(__AVX512F__)
    __m512i all = _mm512_castsi128_si512(read_unaligned<__m128i>(at(0)));
    all = _mm512_inserti32x4(all, read_unaligned<__m128i>(at(1)), 1);
    all = _mm512_inserti32x4(all, read_unaligned<__m128i>(at(2)), 2);
    return (uvec)_mm512_inserti32x4(all, read_unaligned<__m128i>(at(3)), 3);
#elif defined(__AVX2__)
    return (uvec)_mm256_set_m128i(read_unaligned<__m128i>(at(1)), read_unaligned<__m128i>(at(0)));
#else
    uvec all;
    for (int i = 0; i < QUADS; i++) std::memcpy((char*)&all + 16 * i, at(i), 16);
    return all;
#endif
}

// Lane n has of(n).
template <class Of> INLINE uvec lanes(Of of) {
    uvec all = {};
    UNROLL for (int n = 0; n < LANES; n++) all[n] = of(n);
    return all;
}

// `Bits` bits of each of 16 bytes at at(block), from bit shift(block) up.
template <int Bits, class At, class Shift> INLINE uvec field(int first, At at, Shift shift) {
    uvec bytes = quads([&](int i) { return at(first + i); });
    return bytes >> lanes([&](int n) { return shift(first + n / 4); }) & 0x01010101 * ((1 << Bits) - 1);
}

INLINE octet halves(const u8* p, int stride) {
    auto at = [&](int i) { return read_unaligned<int16_t>(p + i * stride); };
#if defined(__AVX2__)
    return (octet)_mm256_cvtph_ps(stride ? _mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7))
                                         : _mm_set1_epi16(at(0)));
#else
    f16 bits[16] = {};
    float all[16];
    for (int i = 0; i < 8; i++) bits[i].bits = at(i);
    widen(all, bits, 8);
    return read_unaligned<octet>(all);
#endif
}

// Of signed bytes.
INLINE octet eight(uint64_t bytes) {
#if defined(__AVX2__)
    return (octet)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
#else
    using chars = int8_t __attribute__((vector_size(8)));
    return __builtin_convertvector(read_unaligned<chars>(&bytes), octet);
#endif
}

// Sixteen numbers in two octets, as those of each block's first half and those of its second.
INLINE void deal(octet (&to)[2], octet a, octet b) {
#if defined(__clang__)
    to[0] = __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14);
    to[1] = __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15);
#else
    using indices = int32_t __attribute__((vector_size(32)));
    to[0] = __builtin_shuffle(a, b, indices{0, 2, 4, 6, 8, 10, 12, 14});
    to[1] = __builtin_shuffle(a, b, indices{1, 3, 5, 7, 9, 11, 13, 15});
#endif
}

INLINE Scales whole(octet scale, octet offset) { return {{scale, scale}, {offset, offset}}; }

INLINE Scales centred(octet a, octet b, float zero) {
    Scales s;
    deal(s.scale, a, b);
    s.offset[0] = s.scale[0] * zero, s.offset[1] = s.scale[1] * zero;
    return s;
}

constexpr uint64_t EACH_BYTE = 0x0101010101010101;
INLINE uint64_t word(const u8* p) { return read_unaligned<uint64_t>(p); }

struct Q8_0 {
    static constexpr int BLOCK = 32, RUN_BYTES = 8 * 34, TOP = 255, HALVES = false;
    static INLINE Scales scales(const u8* p) { octet d = halves(p, 34); return whole(d, d * 128); }
    static INLINE uvec levels(const u8* p, int first, int half) {
        return quads([&](int i) { return p + 34 * (first + i) + 2 + 16 * half; }) ^ 0x80808080;
    }
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int Bits, bool HasMinimum> struct Small {
    static constexpr int HEAD = HasMinimum ? 4 : 2, SIZE = HEAD + 4 * Bits;
    static constexpr int BLOCK = 32, RUN_BYTES = 8 * SIZE, TOP = (1 << Bits) - 1, HALVES = false;
    static INLINE Scales scales(const u8* p) {
        octet d = halves(p, SIZE);
        return whole(d, HasMinimum ? -halves(p + 2, SIZE) : d * float(1 << (Bits - 1)));
    }
    static INLINE uvec levels(const u8* p, int first, int half) {
        uvec low = quads([&](int i) { return p + SIZE * (first + i + 1) - 16; }) >> 4 * half & 0x0f0f0f0f;
        if constexpr (Bits == 4) return low;
        uvec words = quads([&](int i) { return p + SIZE * (first + i) + HEAD; });
#if defined(__clang__)
        words = lanes([&](int n) { return words[n & ~3]; });
#else
        words = __builtin_shuffle(words, lanes([](int n) { return n & ~3; }));
#endif
        uvec fifths = words >> lanes([&](int n) { return 16 * half + n % 4 * 4; }) & 15;
        return low | (fifths * 0x02040810 & 0x10101010);
    }
};

struct MXFP4 {
    static constexpr int BLOCK = 32, RUN_BYTES = 8 * 17, TOP = 24, HALVES = false;
    static INLINE Scales scales(const u8* p) {
        uint32_t bits[8];  // of half the scale, since the levels are doubled
        UNROLL for (int i = 0; i < 8; i++) bits[i] = p[17 * i] < 2 ? 0x00200000 << p[17 * i] : (p[17 * i] - 1) << 23;
        octet d = read_unaligned<octet>(bits);
        return whole(d, d * 12);
    }
    static INLINE uvec levels(const u8* p, int first, int half) {
        static constexpr u8 TABLE[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
        uvec codes = quads([&](int i) { return p + 17 * (first + i) + 1; }) >> 4 * half & 0x0f0f0f0f;
#if defined(__AVX512F__)
        return (uvec)_mm512_shuffle_epi8((__m512i)quads([](int) { return TABLE; }), (__m512i)codes);
#elif defined(__AVX2__)
        return (uvec)_mm256_shuffle_epi8((__m256i)quads([](int) { return TABLE; }), (__m256i)codes);
#else
        for (int i = 0; i < 4 * LANES; i++) ((u8*)&codes)[i] = TABLE[((u8*)&codes)[i]];
        return codes;
#endif
    }
};

INLINE uvec two_bits(const u8* p, int first, int half) {
    return field<2>(first, [&](int b) { return p + b / 4 * 32 + 16 * half; }, [](int b) { return b % 4 * 2; });
}

INLINE uvec one_bit(const u8* p, int first, int half) {
    return field<1>(first, [&](int) { return p + 16 * half; }, [](int b) { return b; });
}

struct Q2_K {
    static constexpr int BLOCK = 256, RUN_BYTES = 84, TOP = 3, HALVES = true;
    static INLINE Scales scales(const u8* p) {
        auto nibbles = [&](int at, int shift) { return eight(word(p + at) >> shift & 15 * EACH_BYTE); };
        octet d = halves(p + 80, 0), minimum = halves(p + 82, 0);
        Scales s;
        deal(s.scale, d * nibbles(0, 0), d * nibbles(8, 0));
        deal(s.offset, minimum * nibbles(0, 4), minimum * nibbles(8, 4));
        return s;
    }
    static INLINE uvec levels(const u8* p, int first, int half) { return two_bits(p + 16, first, half); }
};

struct Q3_K {
    static constexpr int BLOCK = 256, RUN_BYTES = 110, TOP = 7, HALVES = true;
    static INLINE Scales scales(const u8* p) {
        uint64_t low = word(p + 96), high = read_unaligned<uint32_t>(p + 104);
        high |= high >> 2 << 32;
        auto six = [&](int shift) { return eight((low >> shift & 15 * EACH_BYTE) | (high >> shift & 3 * EACH_BYTE) << 4); };
        octet d = halves(p + 108, 0);
        return centred(d * (six(0) - 32), d * (six(4) - 32), 4);
    }
    static INLINE uvec levels(const u8* p, int first, int half) {
        return two_bits(p + 32, first, half) | one_bit(p, first, half) << 2;
    }
};

// Q4_K and Q5_K.
template <int Bits> struct K {
    static constexpr int BLOCK = 256, RUN_BYTES = 16 + 32 * Bits, TOP = (1 << Bits) - 1, HALVES = false;
    static INLINE Scales scales(const u8* p) {
        uint64_t rest = read_unaligned<uint32_t>(p + 12);
        auto six = [&](int at, int shift) {
            uint64_t own = read_unaligned<uint32_t>(p + at);
            return eight((own & 0x3f3f3f3f) | ((rest >> shift & 0x0f0f0f0f) | (own >> 2 & 0x30303030)) << 32);
        };
        return whole(halves(p, 0) * six(4, 0), halves(p + 2, 0) * six(8, 4));
    }
    static INLINE uvec levels(const u8* p, int first, int half) {
        auto at = [&](int b) { return p + RUN_BYTES - 128 + b / 2 * 32 + 16 * half; };
        uvec low = field<4>(first, at, [](int b) { return b % 2 * 4; });
        return Bits == 4 ? low : low | one_bit(p + 16, first, half) << 4;
    }
};

struct Q6_K {
    static constexpr int BLOCK = 256, RUN_BYTES = 210, TOP = 63, HALVES = true;
    static INLINE Scales scales(const u8* p) {
        octet d = halves(p + 208, 0);
        return centred(d * eight(word(p + 192)), d * eight(word(p + 200)), 32);
    }
    static INLINE uvec levels(const u8* p, int first, int half) {
        auto at = [&](int b) { return p + b / 4 * 64 + b % 2 * 32 + 16 * half; };
        return field<4>(first, at, [](int b) { return b % 4 / 2 * 4; }) | two_bits(p + 128, first, half) << 4;
    }
};

// In the order of library.py's FORMATS.
template <class Body> INLINE void with_format(i64 format, Body body) {
    i64 number = 0;
    auto among = [&](auto... formats) { ((number++ == format ? body(formats) : void()), ...); };
    among(Q8_0{}, Small<4, false>{}, Small<4, true>{}, Small<5, false>{}, Small<5, true>{}, MXFP4{}, Q2_K{}, Q3_K{}, K<4>{},
          K<5>{}, Q6_K{});
}
