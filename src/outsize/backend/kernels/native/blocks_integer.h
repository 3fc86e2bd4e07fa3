// GGUF's formats whose levels are evenly spaced. blocks.h says what a format provides.
#pragma once
#include "blocks.h"

// A block is a float16 scale and 32 signed bytes.
struct Q8_0 : StoredRun {
    static constexpr int BLOCK_BYTES = 34;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = 255;
    static constexpr bool HAS_HALF_SCALES = false;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        vec8 scale = load_f16x8(run, BLOCK_BYTES);
        return block_scales(scale, scale * 128);
    }

    INLINE uvec levels(int first_block, int half) const {
        uvec signed_levels = gather_halves(
            [&](int i) { return run + BLOCK_BYTES * (first_block + i) + 2 + HALF_BLOCK * half; });
        return signed_levels ^ 0x80808080;
    }
};

// These are Q4_0, Q4_1, Q5_0 and Q5_1. A block is a float16 scale, perhaps a float16 minimum,
// perhaps 4 bytes of fifth bits, and 16 bytes whose low nibbles are its first half.
template <int Bits, bool HasMinimum> struct NibbleFormat : StoredRun {
    static constexpr int HEADER_BYTES = HasMinimum ? 4 : 2;
    static constexpr int BLOCK_BYTES = HEADER_BYTES + 4 * Bits;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = (1 << Bits) - 1;
    static constexpr bool HAS_HALF_SCALES = false;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        vec8 scale = load_f16x8(run, BLOCK_BYTES);
        constexpr float ZERO_LEVEL = 1 << (Bits - 1);
        vec8 offset = HasMinimum ? -load_f16x8(run + 2, BLOCK_BYTES) : scale * ZERO_LEVEL;
        return block_scales(scale, offset);
    }

    INLINE uvec levels(int first_block, int half) const {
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
struct Q2_K : StoredRun {
    static constexpr int RUN_BYTES = 84;
    static constexpr int MAX_LEVEL = 3;
    static constexpr bool HAS_HALF_SCALES = true;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        uvec8 words = widen_u16x8(run);
        auto nibbles = [&](int index) { return to_floats(words >> 4 * index & 15); };
        vec8 scale_factor = load_f16x8(run + 80, 0);
        vec8 minimum_factor = load_f16x8(run + 82, 0);
        return {{scale_factor * nibbles(0), scale_factor * nibbles(2)},
                {minimum_factor * nibbles(1), minimum_factor * nibbles(3)}};
    }

    INLINE uvec levels(int first_block, int half) const {
        return two_bit_fields(run + 16, first_block, half);
    }
};

// A run is 32 bytes of third bits, 64 bytes of low bits, 12 bytes with a 6-bit scale for each half,
// and a float16 factor for those scales.
struct Q3_K : StoredRun {
    static constexpr int RUN_BYTES = 110;
    static constexpr int MAX_LEVEL = 7;
    static constexpr bool HAS_HALF_SCALES = true;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        uint64_t low_nibbles = read_u64(run + 96);
        uint64_t high_pairs = read_u32(run + 104);
        high_pairs |= high_pairs >> 2 << 32;
        auto six_bits = [&](int shift) {
            uint64_t low = low_nibbles >> shift & 15 * EACH_BYTE;
            uint64_t high = high_pairs >> shift & 3 * EACH_BYTE;
            return widen_i8x8(low | high << 4);
        };
        vec8 factor = load_f16x8(run + 108, 0);
        return symmetric_half_scales(factor * (six_bits(0) - 32), factor * (six_bits(4) - 32), 4);
    }

    INLINE uvec levels(int first_block, int half) const {
        uvec low_bits = two_bit_fields(run + 32, first_block, half);
        return low_bits | one_bit_fields(run, first_block, half) << 2;
    }
};

// These are Q4_K and Q5_K. A run is a float16 factor each for the scales and for the minimums,
// 12 bytes with a 6-bit scale and minimum for each block, perhaps 32 bytes of fifth bits, and
// 128 bytes of nibbles.
template <int Bits> struct NibbleKFormat : StoredRun {
    static constexpr int RUN_BYTES = 16 + 32 * Bits;
    static constexpr int MAX_LEVEL = (1 << Bits) - 1;
    static constexpr bool HAS_HALF_SCALES = false;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        uint64_t shared_nibbles = read_u32(run + 12);
        auto six_bits = [&](int first_byte, int shift) {
            uint64_t bytes = read_u32(run + first_byte);
            uint64_t first_four = bytes & 0x3f3f3f3f;
            uint64_t last_four = (shared_nibbles >> shift & 0x0f0f0f0f) | (bytes >> 2 & 0x30303030);
            return widen_i8x8(first_four | last_four << 32);
        };
        return block_scales(load_f16x8(run, 0) * six_bits(4, 0),
                            load_f16x8(run + 2, 0) * six_bits(8, 4));
    }

    INLINE uvec levels(int first_block, int half) const {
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
struct Q6_K : StoredRun {
    static constexpr int RUN_BYTES = 210;
    static constexpr int MAX_LEVEL = 63;
    static constexpr bool HAS_HALF_SCALES = true;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        vec8 factor = load_f16x8(run + 208, 0);
        return symmetric_half_scales(factor * widen_i8x8(read_u64(run + 192)),
                                     factor * widen_i8x8(read_u64(run + 200)), 32);
    }

    INLINE uvec levels(int first_block, int half) const {
        auto address_of = [&](int block) {
            return run + block / 4 * 64 + block % 2 * 32 + HALF_BLOCK * half;
        };
        auto shift_of = [](int block) { return block % 4 / 2 * 4; };
        uvec low_bits = gather_bit_fields<4>(first_block, address_of, shift_of);
        return low_bits | two_bit_fields(run + 128, first_block, half) << 4;
    }
};

// What the formats of one and two bits share. Each has a float16 scale for StoredBlock weights,
// and its levels stand for -1, 0, 1 and 2 times that.
template <int StoredBlock, int BlockBytes, int ScaleOffset> struct TinyFormat : StoredRun {
    static constexpr int STORED_BLOCK = StoredBlock;
    static constexpr int RUN_BYTES = RUN / StoredBlock * BlockBytes;
    static constexpr int MAX_LEVEL = 3;
    static constexpr bool HAS_HALF_SCALES = false;
    static constexpr int FUSED_TOKENS = 0;

    INLINE const u8* stored_block(int block) const {
        return run + block * BLOCK / StoredBlock * BlockBytes;
    }

    INLINE Scales scales() const {
        u8 bits[2 * BLOCKS_PER_RUN];
        UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block++) {
            std::memcpy(bits + 2 * block, stored_block(block) + ScaleOffset, 2);
        }
        vec8 scale = load_f16x8(bits, 2);
        return block_scales(scale, scale);
    }
};

// A block is the scale and a bit for each of 128 weights, which is set for 1 and clear for -1.
struct Q1_0 : TinyFormat<128, 18, 0> {
    INLINE uvec levels(int first_block, int half) const {
        auto address_of = [&](int block) { return stored_block(block) + 2; };
        auto bit_of = [](int weight) { return weight % 128; };
        return (uvec)(test_bits(first_block, half, address_of, bit_of) & 2);
    }
};

// A block is the scale and two bits for each of 64 weights, in order.
struct Q2_0 : TinyFormat<64, 18, 0> {
    INLINE uvec levels(int first_block, int half) const {
        auto address_of = [&](int block) { return stored_block(block) + 2; };
        auto low_bit_of = [](int weight) { return weight % 64 * 2; };
        auto high_bit_of = [](int weight) { return weight % 64 * 2 + 1; };
        return (uvec)((test_bits(first_block, half, address_of, low_bit_of) & 1) |
                      (test_bits(first_block, half, address_of, high_bit_of) & 2));
    }
};

// A run is 32 bytes and 16 bytes of five levels each, 4 bytes of four, and the scale. A byte is a
// fraction of 256, whose digits in base three are its levels.
struct TQ1_0 : TinyFormat<RUN, 54, 52> {
    INLINE uvec levels(int first_block, int half) const {
        uvec stored = gather_halves([&](int i) {
            int weight = (first_block + i) * BLOCK + half * HALF_BLOCK;
            return run + (weight < 160 ? weight % 32 : weight < 240 ? 32 : 36);
        });
        bvec indices = make_bytes(first_block, half, [](int weight) {
            return weight < 240 ? weight % 16 : 12 + weight % 4;
        });
        bvec powers = make_bytes(first_block, half, [](int weight) {
            constexpr int POWERS[] = {1, 3, 9, 27, 81};
            if (weight < 160) return POWERS[weight / 32];
            return POWERS[weight < 240 ? (weight - 160) / 16 : (weight - 240) / 4];
        });
        bvec fractions = (bvec)shuffle_bytes(stored, (uvec)indices) * powers;
        return (uvec)(-(fractions > 85) - (fractions > 170));  // True is -1.
    }
};

// A run is 64 bytes of levels as Q2_K has them, and the scale.
struct TQ2_0 : TinyFormat<RUN, 66, 64> {
    INLINE uvec levels(int first_block, int half) const {
        return two_bit_fields(run, first_block, half);
    }
};
