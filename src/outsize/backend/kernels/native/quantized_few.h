// Multiplies few tokens by a quantized weight, in integers.
#pragma once
#include "bytes.h"
#include "quantized.h"

namespace {

// Rounds one token to bytes, with a scale for each block.
template <class T> void quantize_token(const T* x, i64 inputs, Run* runs) {
    using i8vec = int8_t __attribute__((vector_size(LANES)));
    if (inputs % RUN) runs[inputs / RUN] = {};
    for (i64 k = 0; k < inputs; k += BLOCK) {
        Run& run = runs[k / RUN];
        vec largest = splat(MIN_MAGNITUDE);
        UNROLL for (int i = 0; i < BLOCK; i += LANES) {
            largest = max_magnitude(largest, magnitude(load(x + k + i)));
        }
        // After this, every lane has the largest of them all.
        UNROLL for (int round = 1; round < LANES; round *= 2) {
            largest = max_magnitude(interleave<0>(largest, largest),
                                    interleave<LANES / 2>(largest, largest));
        }
        int block = k % RUN / BLOCK;
        UNROLL for (int half = 0; half < 2; half++) {
            vec level_sum = {};
            UNROLL for (int i = 0; i < HALF_BLOCK; i += LANES) {
                ivec levels = round_to_int(load(x + k + HALF_BLOCK * half + i) * (127.f / largest));
                i8vec bytes = __builtin_convertvector(levels, i8vec);
                std::memcpy(run.levels + Run::index(block, half) + i, &bytes, LANES);
                level_sum += __builtin_convertvector(levels, vec);
            }
            run.scales.scale[half][block] = largest[0] / 127;
            run.scales.offset[half][block] = sum_lanes(level_sum) * largest[0] / 127;
        }
    }
}

// Computes the dot products of Rows rows with Tokens tokens that follow each other in `x`.
// They go to sums[token * MAX_PANEL_ROWS + row * row_gap].
template <class Format, int Rows, int Tokens>
INLINE void dot_bytes(const QuantizedWeight& weight, const u8* const (&rows)[Rows], i64 row_gap,
                      const Scales* scales_apart, const Run* x, float* sums) {
    static_assert(Rows == 1 || !Format::HAS_SCALES_APART);
    i64 inputs = weight.inputs;
    i64 runs_per_token = ceil_div(inputs, RUN);
    constexpr int SCALES_PER_BLOCK = Format::HAS_HALF_SCALES ? 2 : 1;
    constexpr int PREFETCHED_BYTES = Format::RUN_BYTES == sizeof(Run) ? 0 : Format::RUN_BYTES;
    vec totals[Rows][Tokens] = {};
    vec8 offsets[Rows][Tokens] = {};  // The weights' offsets are summed apart, and subtracted last.
    u8 padded[Format::RUN_BYTES];
    for (i64 k = 0; k < inputs; k += RUN, x++) {
        UNROLL for (int row = 0; row < Rows; row++) {
            UNROLL for (int line = 0; line < PREFETCHED_BYTES; line += CACHE_LINE_BYTES) {
                prefetch(rows[row] + k / RUN * Format::RUN_BYTES + DOT_PREFETCH_BYTES + line);
            }
            auto stored = stored_run<Format>(rows[row], k, inputs, weight.codebook,
                                             scales_apart + k / RUN, padded);
            Scales scales = stored.scales();
            UNROLL for (int token = 0; token < Tokens; token++) {
                const Scales& token_scales = x[token * runs_per_token].scales;
                offsets[row][token] += scales.offset[0] * token_scales.offset[0] +
                                       scales.offset[1] * token_scales.offset[1];
            }
            UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block += BLOCKS_PER_VEC) {
                uvec levels[2] = {stored.levels(block, 0), stored.levels(block, 1)};
                UNROLL for (int token = 0; token < Tokens; token++) {
                    const Run& run = x[token * runs_per_token];
                    ByteDot<Format::MAX_LEVEL> dots[2];
                    UNROLL for (int half = 0; half < 2; half++) {
                        uvec bytes = read_unaligned<uvec>(run.levels + Run::index(block, half));
                        dots[Format::HAS_HALF_SCALES ? half : 0].add(half, levels[half], bytes);
                    }
                    UNROLL for (int half = 0; half < SCALES_PER_BLOCK; half++) {
                        vec dot = dots[half].result();
                        vec8 scale = scales.scale[half] * run.scales.scale[0];
                        totals[row][token] += dot * spread_over_blocks(scale, block);
                    }
                }
            }
        }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int token = 0; token < Tokens; token++) {
            vec offset = {};
            std::memcpy(&offset, &offsets[row][token], std::min(sizeof(vec), sizeof(vec8)));
            if constexpr (LANES == 4) offset += load((const float*)&offsets[row][token] + LANES);
            sums[token * MAX_PANEL_ROWS + row * row_gap] = sum_lanes(totals[row][token] - offset);
        }
    }
}

// Sums a whole panel for Tokens tokens, and decodes each run in registers.
template <class Format, int Tokens>
FLATTEN void sum_panel_fused(const QuantizedWeight& weight, const char* panel, i64 first_row,
                             i64 num_rows, const Run* x, float* sums, float* scratch) {
    // Rows that lie far apart are read side by side, as long streams for the hardware prefetcher.
    // The formats that take longer to decode than to read gain nothing from that.
    constexpr int STREAMS = Format::FUSED_TOKENS > 1 ? std::clamp(LANES / 2 / Tokens, 1, 4) : 1;
    i64 row_gap = num_rows / STREAMS;
    Scales* scales_apart = (Scales*)scratch;
    for (i64 row = 0; row < num_rows - (STREAMS - 1) * row_gap; row++) {
        const u8* rows[STREAMS];
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            rows[stream] = weight.panel_row(panel, first_row, row + stream * row_gap);
        }
        if constexpr (Format::HAS_SCALES_APART) {
            Format::read_scales(weight, first_row + row, 0, weight.inputs, scales_apart);
        }
        dot_bytes<Format, STREAMS, Tokens>(weight, rows, row_gap, scales_apart, x, sums + row);
    }
}

// A run that unpack_run has written, as a format.
template <int MaxLevel> struct UnpackedRun : StoredRun {
    static constexpr int RUN_BYTES = sizeof(Run);
    static constexpr int MAX_LEVEL = MaxLevel;
    static constexpr bool HAS_HALF_SCALES = true;

    INLINE Scales scales() const { return ((const Run*)run)->scales; }

    INLINE uvec levels(int first_block, int half) const {
        return read_unaligned<uvec>(run + Run::index(first_block, half));
    }
};

template <int MaxLevel, int Tokens>
FLATTEN void dot_unpacked(const QuantizedWeight& weight, const Run* row, const Run* x,
                          float* sums) {
    const u8* rows[] = {(const u8*)row};
    dot_bytes<UnpackedRun<MaxLevel>, 1, Tokens>(weight, rows, 0, &row->scales, x, sums);
}

// One format's kernels for few tokens. Each array is for groups of one, two and four tokens.
struct FewKernels {
    using Fused = void (*)(const QuantizedWeight&, const char*, i64, i64, const Run*, float*,
                           float*);
    using Dot = void (*)(const QuantizedWeight&, const Run*, const Run*, float*);
    Fused fused[3];  // These may be null.
    Dot unpacked[3];
    UnpackRun unpack;

    template <class Format> static FewKernels of() {
        constexpr int BOUND = Format::MAX_LEVEL < 128 ? 127 : 255;
        FewKernels kernels = {
            {},
            {dot_unpacked<BOUND, 1>, dot_unpacked<BOUND, 2>, dot_unpacked<BOUND, 4>},
            unpack_run<Format>};
        if constexpr (Format::FUSED_TOKENS >= 1) kernels.fused[0] = sum_panel_fused<Format, 1>;
        if constexpr (Format::FUSED_TOKENS == 4) {
            kernels.fused[1] = sum_panel_fused<Format, 2>;
            kernels.fused[2] = sum_panel_fused<Format, 4>;
        }
        return kernels;
    }
};

// Calls body(first_token, kernel_index) for groups of four, two or one token. Three go as four.
template <class Body> INLINE void for_each_token_group(i64 tokens, Body body) {
    for (i64 token = 0; token < tokens; token += 4) {
        body(token, std::min<i64>(tokens - token - 1, 2));
    }
}

// Returns a status, as read_fully does.
int multiply_few_in_bytes(const Workspace& workspace, const QuantizedWeight& weight,
                          const StoredRows& stored, const FewKernels& kernels, const Input& x,
                          i64 tokens, const Output& out) {
    i64 runs_per_token = ceil_div(weight.inputs, RUN);
    Run* quantized = (Run*)workspace.shared();
    workspace.token_layout = NO_TOKENS;
    with_type(x.dtype, [&](auto type) {
        for (i64 token = 0; token < tokens; token++) {
            auto* from = (const decltype(type)*)x.data + token * x.token_stride;
            quantize_token(from, weight.inputs, quantized + token * runs_per_token);
        }
    });
    // A group of three gets a fourth token of zeros.
    i64 padding_runs = tokens % 4 == 3 ? runs_per_token : 0;
    std::fill_n(quantized + tokens * runs_per_token, padding_runs, Run{});

    bool is_fused = kernels.fused[tokens == 1 ? 0 : 2];
    auto sum_panel = [&](const char* panel, i64 first_row, i64 rows, float* sums) {
        float* scratch = sums + PANEL_SCRATCH_FLOATS;
        if (is_fused) {
            return for_each_token_group(tokens, [&](i64 token, i64 kernel) {
                const Run* group = quantized + token * runs_per_token;
                float* to = sums + token * MAX_PANEL_ROWS;
                kernels.fused[kernel](weight, panel, first_row, rows, group, to, scratch);
            });
        }
        Run* runs = (Run*)scratch;
        for (i64 row = 0; row < rows; row++) {
            const u8* stored_row = weight.panel_row(panel, first_row, row);
            for (i64 i = 0; i < runs_per_token; i++) {
                kernels.unpack(weight, first_row + row, stored_row, i * RUN, DOT_PREFETCH_BYTES,
                               runs[i]);
            }
            for_each_token_group(tokens, [&](i64 token, i64 kernel) {
                float* to = sums + token * MAX_PANEL_ROWS + row;
                kernels.unpacked[kernel](weight, runs, quantized + token * runs_per_token, to);
            });
        }
    };
    return for_each_panel(workspace, stored, weight.panel_row_multiple(), tokens, out, sum_panel);
}

}  // namespace
