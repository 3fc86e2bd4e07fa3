// Multiplies few tokens by a quantized weight, in integers. Each run is unpacked in registers.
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

// Computes the dot products of Rows rows with Tokens tokens that lie `runs_per_token` apart in `x`.
// They go to sums[token * MAX_PANEL_ROWS + row * row_gap].
template <class Format, int Rows, int Tokens>
INLINE void dot_bytes(const u8* const (&rows)[Rows], i64 row_gap, const Run* x, i64 runs_per_token,
                      i64 inputs, float* sums) {
    constexpr int SCALES_PER_BLOCK = Format::HAS_HALF_SCALES ? 2 : 1;
    vec totals[Rows][Tokens] = {};
    vec8 offsets[Rows][Tokens] = {};  // The weights' offsets are summed apart, and subtracted last.
    u8 padded[Format::RUN_BYTES];
    for (i64 k = 0; k < inputs; k += RUN, x++) {
        UNROLL for (int row = 0; row < Rows; row++) {
            UNROLL for (int line = 0; line < Format::RUN_BYTES; line += CACHE_LINE_BYTES) {
                prefetch(rows[row] + k / RUN * Format::RUN_BYTES + DOT_PREFETCH_BYTES + line);
            }
            const u8* stored = stored_run<Format>(rows[row], k, inputs, padded);
            Scales scales = Format::scales(stored);
            UNROLL for (int token = 0; token < Tokens; token++) {
                const Scales& token_scales = x[token * runs_per_token].scales;
                offsets[row][token] += scales.offset[0] * token_scales.offset[0] +
                                       scales.offset[1] * token_scales.offset[1];
            }
            UNROLL for (int block = 0; block < BLOCKS_PER_RUN; block += BLOCKS_PER_VEC) {
                uvec levels[2] = {Format::levels(stored, block, 0),
                                  Format::levels(stored, block, 1)};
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
            sums[token * MAX_PANEL_ROWS + row * row_gap] = sum_lanes(totals[row][token] - offset);
        }
    }
}

// Sums a whole panel for Tokens tokens.
template <class Format, int Tokens>
FLATTEN void sum_panel_in_bytes(const QuantizedWeight& weight, const char* panel, i64 first_row,
                                i64 num_rows, const Run* x, float* sums) {
    // Rows that lie far apart are read side by side, as long streams for the hardware prefetcher.
    constexpr int STREAMS = std::clamp(LANES / 2 / Tokens, 1, 4);
    i64 row_gap = num_rows / STREAMS;
    for (i64 row = 0; row < num_rows - (STREAMS - 1) * row_gap; row++) {
        const u8* rows[STREAMS];
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            rows[stream] = weight.panel_row(panel, first_row, row + stream * row_gap);
        }
        dot_bytes<Format, STREAMS, Tokens>(rows, row_gap, x, ceil_div(weight.inputs, RUN),
                                           weight.inputs, sums + row);
    }
}

// Returns a status, as read_fully does.
template <class Format>
int multiply_few_in_bytes(const Workspace& workspace, const QuantizedWeight& weight,
                          const StoredRows& stored, const Input& x, i64 tokens, const Output& out) {
    i64 runs_per_token = ceil_div(weight.inputs, RUN);
    Run* quantized = (Run*)workspace.shared();
    workspace.token_layout = NO_TOKENS;
    with_type(x.dtype, [&](auto type) {
        for (i64 token = 0; token < tokens; token++) {
            auto* from = (const decltype(type)*)x.data + token * x.token_stride;
            quantize_token(from, weight.inputs, quantized + token * runs_per_token);
        }
    });
    // Tokens go in groups of four, two or one. Three go as four, with a token of zeros.
    i64 padding_runs = tokens % 4 == 3 ? runs_per_token : 0;
    std::fill_n(quantized + tokens * runs_per_token, padding_runs, Run{});

    auto sum_panel = [&](const char* panel, i64 first_row, i64 rows, float* sums) {
        for (i64 token = 0, group = 0; token < tokens; token += group) {
            group = tokens - token >= 3 ? 4 : tokens - token;
            auto sum = sum_panel_in_bytes<Format, 1>;
            if (group == 2) sum = sum_panel_in_bytes<Format, 2>;
            if (group == 4) sum = sum_panel_in_bytes<Format, 4>;
            sum(weight, panel, first_row, rows, quantized + token * runs_per_token,
                sums + token * MAX_PANEL_ROWS);
        }
    };
    return for_each_panel(workspace, stored, weight.panel_row_multiple(), tokens, out, sum_panel);
}

}  // namespace
