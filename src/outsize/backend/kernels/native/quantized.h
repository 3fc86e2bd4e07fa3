// What the matmuls with quantized weights share. blocks.h explains runs, blocks and levels.
#pragma once
#include <numeric>

#include "blocks.h"
#include "matmul.h"

constexpr i64 STRIPE_MULTIPLE = 8 * LANES;  // A vector of AWQ's words has so many outputs.

// The scales and zero points of a weight that keeps them in tensors of their own, as safetensors
// do. A group is the weights that share a scale. This is mirrored in library.py.
struct Groups {
    const char* scales;  // If this is null, every scale is 1.
    i64 scale_dtype;     // It is a Dtype or a ByteDtype.
    i64 scale_stride_bytes;
    const char* zeros;  // They are packed into words along the outputs, and may be null.
    i64 zero_stride_bytes;
    i64 zero_addend;  // This is added to each word, since GPTQ's first format stores them less one.
    i64 outputs;      // A group spans so many outputs and so many inputs.
    i64 inputs;
    i64 first_output;  // The weight starts so far from the start of the first group.
    i64 first_input;
    const char* index;  // If this is set, it has each input's group as an int32 below `count`.
    i64 count;
};

enum ByteDtype : i64 { E4M3 = 3, E8M0 };

// GGUF's formats go by their numbers in its header. These others are mirrored in library.py.
enum FormatCode : i64 {
    FP8_ROWS = 43,  // This is GGUF's F8_E4M3 too.
    INT4_ROWS = 1000,
    INT8_ROWS,
    UINT8_ROWS,
    MXFP4_ROWS,
    NVFP4_ROWS,
    GPTQ4_COLUMNS,
    GPTQ8_COLUMNS,
    AWQ_COLUMNS,
};

// This is mirrored in library.py. BlockLayout in ggml_blocks.py describes the orders of rows.
struct QuantizedWeight {
    const char* data;      // If this is null, few tokens may read the weight from `file`.
    const char* odd_rows;  // If this is set, `data` has only the even rows.
    i64 format;
    i64 outputs;
    i64 inputs;
    i64 stride_bytes;
    i64 head_rows;  // If this is not 0, each head is stored with its two halves interleaved.
    i64 file;
    i64 file_offset;
    const u8* codebook;
    const char* factor;  // If this is set, it has a float32 that multiplies the whole weight.
    i64 factor_divides;
    Groups groups;

    INLINE bool is_column_major() const { return format >= GPTQ4_COLUMNS; }

    INLINE float read_factor() const {
        float value = factor ? read_unaligned<float>(factor) : 1;
        return factor_divides ? 1 / value : value;
    }

    // Points at another weight of the same shape, whose scales lie as far from its `data`.
    INLINE void move_to(const char* address) {
        for (const char** part : {&odd_rows, &factor, &groups.scales, &groups.zeros,
                                  &groups.index}) {
            if (*part) *part = address + (*part - data);
        }
        data = address;
    }

    // Returns some of the rows. `first` must be a multiple of panel_row_multiple().
    INLINE QuantizedWeight rows(i64 first, i64 count) const {
        QuantizedWeight part = *this;
        i64 offset = (odd_rows ? first / 2 : first) * stride_bytes;
        if (is_column_major()) offset = format == AWQ_COLUMNS ? first / 2 : 4 * first;
        part.data += offset;
        if (odd_rows) part.odd_rows += offset;
        part.groups.first_output += first;
        part.outputs = count;
        return part;
    }

    // Returns where a row is stored. `base` is `data`, or a panel that starts with a whole head.
    INLINE const u8* row_at(const char* base, i64 row) const {
        if (odd_rows) {
            const char* part = row % 2 ? odd_rows + (base - data) : base;
            return (const u8*)part + row / 2 * stride_bytes;
        }
        if (!head_rows) return (const u8*)base + row * stride_bytes;
        // Row i of a head's first half is stored at 2i, and row i of its second half at 2i + 1.
        int row_in_head = (int)row % (int)head_rows;
        int half = 2 * row_in_head >= head_rows;
        return (const u8*)base + (row + row_in_head - half * (head_rows - 1)) * stride_bytes;
    }

    // Returns where a row of the panel that starts at `first_row` is stored.
    INLINE const u8* panel_row(const char* panel, i64 first_row, i64 row) const {
        return odd_rows ? row_at(data, first_row + row) : row_at(panel, row);
    }

    INLINE StoredRows stored_rows(i64 row_bytes) const {
        return {data, file, file_offset, outputs, stride_bytes, row_bytes};
    }

    // A panel's rows must be a multiple of this, so that it has whole heads or whole vectors.
    INLINE i64 panel_row_multiple() const {
        if (is_column_major()) return STRIPE_MULTIPLE;
        return std::lcm(PANEL_ROW_MULTIPLE, std::max<i64>(1, head_rows));
    }
};

namespace {

constexpr i64 UNPACK_PREFETCH_BYTES = 512;

// A run of weights or of a token's inputs, with a byte for each.
struct alignas(64) Run {
    u8 levels[RUN];  // The halves are in the order in which a format's `levels` gives them.
    Scales scales;   // For a token, the offsets are the sums of its halves.

    // Returns where one half of a block starts in `levels`.
    static constexpr int index(int block, int half) {
        int vector = block / BLOCKS_PER_VEC * 2 + half;
        return vector * 4 * LANES + block % BLOCKS_PER_VEC * HALF_BLOCK;
    }
};

// Returns the run that starts at input k. If the row ends inside it, it is copied to `padded` and
// filled up with zeros.
template <class Format>
INLINE Format stored_run(const u8* row, i64 k, i64 inputs, const u8* codebook,
                         const Scales* scales_apart, u8 (&padded)[Format::RUN_BYTES]) {
    const u8* run = row + k / RUN * Format::RUN_BYTES;
    if (Format::STORED_BLOCK < RUN && __builtin_expect(k + RUN > inputs, 0)) {
        std::memset(padded, 0, Format::RUN_BYTES);
        run = (const u8*)std::memcpy(padded, run, (inputs - k) * Format::RUN_BYTES / RUN);
    }
    return Format{StoredRun{run, codebook, scales_apart}};
}

// Unpacks the run that starts at input k of a row, which is stored at `stored_row`. Prefetches the
// run that lies `ahead_bytes` after it.
template <class Format>
FLATTEN void unpack_run(const QuantizedWeight& weight, i64 row, const u8* stored_row, i64 k,
                        i64 ahead_bytes, Run& run) {
    UNROLL for (int line = 0; line < Format::RUN_BYTES; line += CACHE_LINE_BYTES) {
        prefetch(stored_row + k / RUN * Format::RUN_BYTES + ahead_bytes + line);
    }
    if constexpr (Format::HAS_SCALES_APART) {
        Format::read_scales(weight, row, k, std::min<i64>(RUN, weight.inputs - k), &run.scales);
    }
    u8 padded[Format::RUN_BYTES];
    auto stored =
        stored_run<Format>(stored_row, k, weight.inputs, weight.codebook, &run.scales, padded);
    run.scales = stored.scales();
    UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block += BLOCKS_PER_VEC) {
        UNROLL for (int half = 0; half < 2; half++) {
            store((float*)(run.levels + Run::index(block, half)), (vec)stored.levels(block, half));
        }
    }
}

// Code that takes unpack_run through this pointer is compiled once, and not for every format.
using UnpackRun = void (*)(const QuantizedWeight& weight, i64 row, const u8* stored_row, i64 k,
                           i64 ahead_bytes, Run& run);

// The rest is for rounding tokens to bytes. A block's largest magnitude becomes 127.
constexpr float MIN_MAGNITUDE = 1e-30f;  // This keeps a block of zeros from dividing by zero.

INLINE vec magnitude(vec values) { return (vec)((uvec)values & 0x7fffffff); }

// Compares magnitudes as integers, so that a NaN is the largest and reaches the output.
INLINE vec max_magnitude(vec a, vec b) { return (vec)((ivec)a > (ivec)b ? (ivec)a : (ivec)b); }

INLINE ivec round_to_int(vec values) {
    constexpr int32_t ROUNDING_BIAS_BITS = 0x4b400000;
    return (ivec)(values + ROUNDING_BIAS) - ROUNDING_BIAS_BITS;
}

}  // namespace
