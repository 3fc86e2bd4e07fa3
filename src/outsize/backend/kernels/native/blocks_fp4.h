// GGUF's formats of four-bit floats. blocks.h says what a format provides.
#pragma once
#include "blocks.h"

constexpr int FP4_ZERO_LEVEL = 12;

// Turns codes into levels. A level is twice the code's float, plus FP4_ZERO_LEVEL.
INLINE uvec fp4_levels(uvec codes) {
    static constexpr u8 LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return shuffle_bytes(gather_halves([](int) { return LEVELS; }), codes);
}

// A block is an 8-bit exponent and 32 four-bit floats.
struct MXFP4 : StoredRun {
    static constexpr int BLOCK_BYTES = 17;
    static constexpr int STORED_BLOCK = BLOCK;
    static constexpr int RUN_BYTES = BLOCKS_PER_RUN * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = 2 * FP4_ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = false;
    static constexpr int FUSED_TOKENS = 4;

    INLINE Scales scales() const {
        uint64_t bytes = 0;
        UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block++) {
            bytes |= (uint64_t)run[BLOCK_BYTES * block] << 8 * block;
        }
        // These are the bits of half the scale, which is subnormal for the two least exponents.
        uvec8 exponents = widen_u8x8((const u8*)&bytes);
        vec8 scale = (vec8)(exponents < 2 ? 0x00200000 << (exponents & 1) : (exponents - 1) << 23);
        return block_scales(scale, scale * FP4_ZERO_LEVEL);
    }

    INLINE uvec levels(int first_block, int half) const {
        uvec code_pairs =
            gather_halves([&](int i) { return run + BLOCK_BYTES * (first_block + i) + 1; });
        return fp4_levels(code_pairs >> 4 * half & 0x0f0f0f0f);
    }
};

// A stored block is four E4M3 scales, and then 8 bytes for each scale's 16 codes. The low nibbles
// are the first eight.
struct NVFP4 : StoredRun {
    static constexpr int BLOCK_BYTES = 36;
    static constexpr int STORED_BLOCK = 64;
    static constexpr int RUN_BYTES = 4 * BLOCK_BYTES;
    static constexpr int MAX_LEVEL = 2 * FP4_ZERO_LEVEL;
    static constexpr bool HAS_HALF_SCALES = true;

    INLINE Scales scales() const {
        using uvec4 = uint32_t __attribute__((vector_size(16)));
        using bvec16 = u8 __attribute__((vector_size(16)));
        auto at = [&](int i) { return read_u32(run + BLOCK_BYTES * i); };
        // ggml ignores a scale's sign, and reads NaN as zero.
        bvec16 bytes = (bvec16)uvec4{at(0), at(1), at(2), at(3)} & 127;
        bytes &= (bvec16)(bytes != 127);
        vec8 widened[2];
        widen_e4m3x16(&bytes, (float*)widened);
        constexpr float FACTOR = E4M3_PER_F16 / 2;
        return symmetric_half_scales(widened[0] * FACTOR, widened[1] * FACTOR, FP4_ZERO_LEVEL);
    }

    INLINE uvec levels(int first_block, int half) const {
        uvec code_pairs = gather_halves([&](int i) {
            int block = first_block + i;
            return run + block / 2 * BLOCK_BYTES + 4 + block % 2 * 16;
        });
        bvec indices =
            make_bytes(first_block, half, [&](int weight) { return 8 * half + weight % 8; });
        uvec shifts = make_lanes([](int lane) { return lane % 4 / 2 * 4; });
        return fp4_levels(shuffle_bytes(code_pairs, (uvec)indices) >> shifts & 0x0f0f0f0f);
    }
};
