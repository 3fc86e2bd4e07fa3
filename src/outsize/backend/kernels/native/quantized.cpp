// The matmul with weights in GGUF's block formats, which are unpacked only in registers or in L1.
//
// Tokens of 16 bits are rounded to bytes, with a scale for each block, and are multiplied as
// integers. Tokens in float32 are multiplied exactly, as are all in a build without HAS_BYTE_DOT.
#include "quantized_few.h"
#include "quantized_many.h"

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

// Multiplies without rounding the tokens. Returns a status, as read_fully does.
int multiply_in_floats(const Workspace& workspace, const QuantizedWeight& weight,
                       const StoredRows& stored, UnpackRun unpack, const Input& x, i64 tokens,
                       const Output& out) {
    auto dequantize_run = [&](const u8* row, i64 k, float* values) {
        Run run;
        unpack(row, k, weight.inputs, UNPACK_PREFETCH_BYTES, run);
        dequantize(run, values);
    };

    if (tokens <= FEW_TOKENS) {
        widen_tokens(workspace, x, tokens, weight.inputs);
        auto sum_panel = [&](const char* panel, i64 first_row, i64 rows, float* sums) {
            float* widened = sums + PANEL_SCRATCH_FLOATS;
            for (i64 row = 0; row < rows; row++) {
                const u8* stored_row = weight.panel_row(panel, first_row, row);
                for (i64 k = 0; k < weight.inputs; k += RUN) {
                    dequantize_run(stored_row, k, widened + k);
                }
                dot_all_tokens<1, false>(widened, 0, 0, workspace.shared(), tokens, weight.inputs,
                                         sums + row);
            }
        };
        i64 row_multiple = weight.panel_row_multiple();
        return for_each_panel(workspace, stored, row_multiple, tokens, out, sum_panel);
    }

    auto pack = [&](i64 first_token, i64 block_tokens) {
        pack_tokens<false>(workspace, x, first_token, block_tokens, weight.inputs);
    };
    auto sum_panel = [&](i64 first_row, i64 rows, const float* tiles, i64 task_tokens,
                         float* widened, float* sums) {
        for (i64 k = 0; k < weight.inputs; k += RUN) {
            for (i64 row = 0; row < rows; row++) {
                const u8* stored_row = weight.row_at(weight.data, first_row + row);
                dequantize_run(stored_row, k, widened + row * STEP_PITCH);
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
    return 0;
}

// Rounds a format's largest level up, so that similar formats share one compiled kernel.
constexpr int level_bound(int max_level) {
    if (max_level <= 15) return 15;
    if (max_level <= 31) return 31;
    return max_level;
}

}  // namespace

// Does what outsize_matmul does, for an `x` whose rows are contiguous.
EXPORT i64 outsize_matmul_blocks(const Workspace* workspace, const QuantizedWeight* stored_weight,
                                 const char* x, i64 x_dtype, i64 x_token_stride,
                                 i64 /* x_input_stride */, i64 tokens, char* out, i64 out_dtype,
                                 i64 out_stride, const char* bias, i64 add, i64 same_x) {
    const QuantizedWeight& weight = *stored_weight;
    Input input{x, x_dtype, x_token_stride, 1};
    Output output{out, out_dtype, out_stride, bias, add != 0};
    if (!same_x) workspace->token_layout = NO_TOKENS;
    int status = 0;
    with_format(weight.format, [&](auto format) {
        using Format = decltype(format);
        i64 row_bytes = weight.inputs * Format::RUN_BYTES / RUN;
        StoredRows stored{weight.data,    weight.file,         weight.file_offset,
                          weight.outputs, weight.stride_bytes, row_bytes};
        if constexpr (HAS_BYTE_DOT) {
            if (x_dtype != FLOAT32) {
                if (tokens <= FEW_TOKENS) {
                    status = multiply_few_in_bytes<Format>(*workspace, weight, stored, input,
                                                           tokens, output);
                } else {
                    multiply_many_in_bytes<level_bound(Format::MAX_LEVEL), Format::HAS_HALF_SCALES>(
                        *workspace, weight, unpack_run<Format>, input, tokens, output);
                }
                return;
            }
        }
        status = multiply_in_floats(*workspace, weight, stored, unpack_run<Format>, input, tokens,
                                    output);
    });
    return status;
}
