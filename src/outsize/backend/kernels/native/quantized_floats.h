// Multiplies by a quantized weight in floats, without rounding the tokens. That serves tokens in
// float32, builds without HAS_BYTE_DOT, and FP8, whose values are no evenly spaced levels.
#pragma once
#include "quantized_few.h"
#include "quantized_groups.h"

namespace {

// Converts an unpacked run of weights to floats.
INLINE void dequantize(const Run& run, float* __restrict values) {
    UNROLL for (int n = 0; n < 2 * BLOCKS_PER_RUN; n++) {
        int block = n / 2;
        int half = n % 2;
        float scale = run.scales.scale[half][block];
        float offset = run.scales.offset[half][block];
        const u8* levels = run.levels + Run::index(block, half);
#pragma omp simd
        for (int i = 0; i < HALF_BLOCK; i++) {
            values[HALF_BLOCK * n + i] = scale * levels[i] - offset;
        }
    }
}

// dequantize_run(row, stored_row, k, values) must write the run that starts at input k.
template <class DequantizeRun>
void multiply_many_in_floats(const Workspace& workspace, const QuantizedWeight& weight,
                             DequantizeRun dequantize_run, const Input& x, i64 tokens,
                             const Output& out) {
    auto pack = [&](i64 first_token, i64 block_tokens) {
        pack_tokens<false>(workspace, x, first_token, block_tokens, weight.inputs);
    };
    auto sum_panel = [&](i64 first_row, i64 rows, const float* tiles, i64 task_tokens,
                         float* widened, float* sums) {
        for (i64 k = 0; k < weight.inputs; k += RUN) {
            for (i64 row = 0; row < rows; row++) {
                const u8* stored_row = weight.row_at(weight.data, first_row + row);
                dequantize_run(first_row + row, stored_row, k, widened + row * STEP_PITCH);
            }
            for (i64 tile = 0; tile * TILE_TOKENS < task_tokens; tile++) {
                for (i64 row = 0; row < rows; row += TILE_ROWS) {
                    const float* inputs = tiles + (tile * weight.inputs + k) * TILE_TOKENS;
                    i64 depth = std::min<i64>(RUN, weight.inputs - k);
                    const float* strip = widened + row * STEP_PITCH;
                    float* to = sums + tile * SUMS_PER_TILE + row * TILE_TOKENS;
                    multiply_tile(strip, STEP_PITCH, 1, inputs, depth, to, k > 0);
                }
            }
        }
    };
    i64 tile_floats = weight.inputs * TILE_TOKENS;
    for_each_tiled_panel(workspace, weight.outputs, FLOAT_TILES, tile_floats, tokens, out, pack,
                         sum_panel);
}

// Multiplies by a format of levels. Returns a status, as read_fully does.
int multiply_levels_in_floats(const Workspace& workspace, const QuantizedWeight& weight,
                              const StoredRows& stored, UnpackRun unpack, const Input& x,
                              i64 tokens, const Output& out) {
    auto dequantize_run = [&](i64 row, const u8* stored_row, i64 k, float* values) {
        Run run;
        unpack(weight, row, stored_row, k, UNPACK_PREFETCH_BYTES, run);
        dequantize(run, values);
    };
    if (tokens > FEW_TOKENS) {
        multiply_many_in_floats(workspace, weight, dequantize_run, x, tokens, out);
        return 0;
    }
    widen_tokens(workspace, x, tokens, weight.inputs);
    auto sum_panel = [&](const char* panel, i64 first_row, i64 rows, float* sums) {
        float* widened = sums + PANEL_SCRATCH_FLOATS;
        for (i64 row = 0; row < rows; row++) {
            const u8* stored_row = weight.panel_row(panel, first_row, row);
            for (i64 k = 0; k < weight.inputs; k += RUN) {
                dequantize_run(first_row + row, stored_row, k, widened + k);
            }
            dot_all_tokens<1, false>(widened, 0, 0, workspace.shared(), tokens, weight.inputs,
                                     sums + row);
        }
    };
    return for_each_panel(workspace, stored, weight.panel_row_multiple(), tokens, out, sum_panel);
}

// Converts the block of E4M3 weights at `from`, which come out E4M3_PER_F16 times too small.
INLINE void widen_fp8_block(const u8* from, vec (&values)[BLOCK / LANES]) {
    UNROLL for (int i = 0; i < BLOCK; i += 16) {
        widen_e4m3x16(from + i, (float*)values + i);
    }
}

// Computes the dot products of a row in FP8 with Tokens widened tokens. The scale of input k is
// scales[k >> shift].
template <int Tokens>
void dot_fp8(const u8* row, const float* scales, int shift, const float* x, i64 inputs,
             float* sums) {
    vec totals[Tokens] = {};
    for (i64 k = 0; k < inputs; k += BLOCK) {
        prefetch(row + k + DOT_PREFETCH_BYTES);
        vec values[BLOCK / LANES];
        widen_fp8_block(row + k, values);
        UNROLL for (int token = 0; token < Tokens; token++) {
            const float* block = x + token * inputs + k;
            vec sum = values[0] * load(block);
            UNROLL for (int v = 1; v < BLOCK / LANES; v++) {
                sum += values[v] * load(block + v * LANES);
            }
            totals[token] += sum * scales[k >> shift];
        }
    }
    UNROLL for (int token = 0; token < Tokens; token++) {
        sums[token * MAX_PANEL_ROWS] = sum_lanes(totals[token]) * E4M3_PER_F16;
    }
}

// Multiplies by rows of whole blocks in E4M3. Returns a status, as read_fully does.
int multiply_fp8(const Workspace& workspace, const QuantizedWeight& weight, const Input& x,
                 i64 tokens, const Output& out) {
    const Groups& groups = weight.groups;
    int shift = group_shift(groups);
    if (tokens > FEW_TOKENS) {
        auto dequantize_run = [&](i64 row, const u8* stored_row, i64 k, float* to) {
            i64 count = std::min<i64>(RUN, weight.inputs - k);
            float scales[2 * BLOCKS_PER_RUN];
            read_row_scales(groups, row, k, count, scales);
            for (i64 i = 0; i < count; i += BLOCK) {
                prefetch(stored_row + k + i + UNPACK_PREFETCH_BYTES);
                vec values[BLOCK / LANES];
                widen_fp8_block(stored_row + k + i, values);
                UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
                    store(to + i + v * LANES, values[v] * (scales[i >> shift] * E4M3_PER_F16));
                }
            }
        };
        multiply_many_in_floats(workspace, weight, dequantize_run, x, tokens, out);
        return 0;
    }
    widen_tokens(workspace, x, tokens, weight.inputs);
    if (tokens % 4 == 3) std::fill_n(workspace.shared() + tokens * weight.inputs, weight.inputs, 0);
    auto sum_panel = [&](const char* panel, i64 first_row, i64 rows, float* sums) {
        float* scales = sums + PANEL_SCRATCH_FLOATS;
        for (i64 row = 0; row < rows; row++) {
            if (row == 0 || (groups.first_output + first_row + row) % groups.outputs == 0) {
                read_row_scales(groups, first_row + row, 0, weight.inputs, scales);
            }
            const u8* stored_row = weight.panel_row(panel, first_row, row);
            for_each_token_group(tokens, [&](i64 token, i64 kernel) {
                constexpr decltype(&dot_fp8<1>) DOTS[] = {dot_fp8<1>, dot_fp8<2>, dot_fp8<4>};
                const float* group = workspace.shared() + token * weight.inputs;
                float* to = sums + token * MAX_PANEL_ROWS + row;
                DOTS[kernel](stored_row, scales, shift, group, weight.inputs, to);
            });
        }
    };
    StoredRows stored = weight.stored_rows(weight.inputs);
    return for_each_panel(workspace, stored, weight.panel_row_multiple(), tokens, out, sum_panel);
}

}  // namespace
