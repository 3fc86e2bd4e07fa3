// The matmul with unquantized weights: out[token][row] is the sum over k of x[token][k] times
// weight[row][k]. The weights are used as they are stored, and the sums are in float32.
#include "matmul.h"

namespace {

// Half a tile takes nearly as long as a whole one, so dot products are faster up to here. The sums
// beyond FEW_TOKENS lie where a panel from a file would, and such a weight takes no more tokens.
constexpr i64 MAX_DOT_TOKENS = LANES == 16 ? 16 : FEW_TOKENS;

// Multiplies few tokens by a weight that is stored as [outputs][inputs]. Returns a read status.
template <class W, bool Pairs>
int multiply_row_major(const Workspace& workspace, const Weight& weight, i64 tokens,
                       const Output& out) {
    i64 stride_bytes = weight.output_stride * (i64)sizeof(W);
    i64 row_bytes = weight.inputs * (i64)sizeof(W);
    StoredRows stored{weight.data,    weight.file,  weight.file_offset,
                      weight.outputs, stride_bytes, row_bytes};
    auto sum_panel = [&](const char* panel, i64, i64 rows, float* sums) {
        // The panel's quarters are read side by side, as four long streams. Four neighbouring rows
        // would be too short for the hardware prefetcher.
        const W* weights = (const W*)panel;
        i64 stride = weight.output_stride;
        i64 quarter = rows / 4;
        for (i64 row = 0; row < quarter; row++) {
            dot_all_tokens<4, Pairs>(weights + row * stride, stride, quarter, workspace.shared(),
                                     tokens, weight.inputs, sums + row);
        }
        for (i64 row = 4 * quarter; row < rows; row++) {
            dot_all_tokens<1, Pairs>(weights + row * stride, stride, 0, workspace.shared(), tokens,
                                     weight.inputs, sums + row);
        }
    };
    return for_each_panel(workspace, stored, PANEL_ROW_MULTIPLE, tokens, out, sum_panel);
}

// Multiplies few tokens by a weight that is stored as [inputs][outputs].
template <class W>
void multiply_column_major(const Workspace& workspace, const Weight& weight, i64 tokens,
                           const Output& out) {
    constexpr i64 LINES = 4;  // So many inputs are added to the sums at a time.
    constexpr i64 MAX_TASK_OUTPUTS = 2048;
    i64 outputs_per_thread = round_up(ceil_div(weight.outputs, workspace.threads), 64);
    i64 width = std::min<i64>(outputs_per_thread, MAX_TASK_OUTPUTS);
    i64 x_stride = round_up(weight.inputs, LANES);
    workspace.run(ceil_div(weight.outputs, width), [&](i64 task, float* sums) {
        i64 first_output = task * width;
        i64 outputs = std::min(width, weight.outputs - first_output);
        std::fill_n(sums, tokens * width, 0.f);
        for (i64 k = 0; k < weight.inputs; k += LINES) {
            const W* lines[LINES];
            for (int i = 0; i < LINES; i++) {
                // Past the end, the last line is used again. The tokens are padded with zeros.
                i64 input = std::min(k + i, weight.inputs - 1);
                lines[i] = (const W*)weight.data + input * weight.input_stride + first_output;
            }
            for (i64 token = 0; token < tokens; token++) {
                vec x[LINES];
                UNROLL for (int i = 0; i < LINES; i++) {
                    x[i] = splat(workspace.shared()[token * x_stride + k + i]);
                }
                for (i64 output = 0; output < outputs; output += LANES) {
                    vec total = load(sums + token * width + output);
                    UNROLL for (int i = 0; i < LINES; i++) {
                        prefetch(lines[i] + LINES * weight.input_stride + output);
                        total += x[i] * load(lines[i] + output, outputs - output);
                    }
                    store(sums + token * width + output, total);
                }
            }
        }
        for (i64 token = 0; token < tokens; token++) {
            for (i64 output = 0; output < outputs; output += LANES) {
                vec values = load(sums + token * width + output);
                out.write(token, first_output + output, values, outputs - output);
            }
        }
    });
}

// Sums a panel for a few tiles of tokens, where memory must still keep up with the arithmetic.
// So a strip of TILE_ROWS rows is read from end to end, as long streams, and is widened a little at
// a time in L1.
template <class W, bool Pairs>
void sum_panel_by_strips(const Weight& weight, i64 first_row, i64 rows, const float* tiles,
                         i64 tokens, float* widened, float* sums) {
    constexpr i64 STEP = 256 / sizeof(W);
    constexpr i64 LINE_ELEMENTS = CACHE_LINE_BYTES / sizeof(W);
    constexpr i64 AHEAD = 512 / sizeof(W);
    const W* weights = (const W*)weight.data + first_row * weight.output_stride;
    i64 tile_floats = round_up(weight.inputs, LANES) * TILE_TOKENS;
    for (i64 row = 0; row < rows; row += TILE_ROWS) {
        for (i64 k = 0; k < weight.inputs; k += STEP) {
            i64 depth = std::min(STEP, weight.inputs - k);
            // Near the end of a strip, prefetching goes on at the start of the next.
            i64 ahead = k + AHEAD < weight.inputs
                            ? AHEAD
                            : AHEAD - weight.inputs + TILE_ROWS * weight.output_stride;
            for (i64 i = 0; i < std::min<i64>(TILE_ROWS, rows - row); i++) {
                const W* from = weights + (row + i) * weight.output_stride + k;
                UNROLL for (i64 line = 0; line < STEP; line += LINE_ELEMENTS) {
                    prefetch(from + ahead + line);
                }
                if (depth == STEP) {  // A constant count lets the compiler unroll this.
                    widen(widened + i * STEP, from, STEP);
                } else {
                    widen(widened + i * STEP, from, depth);
                }
            }
            for (i64 tile = 0; tile * TILE_TOKENS < tokens; tile++) {
                const float* x = tiles + tile * tile_floats + k * TILE_TOKENS;
                float* to = sums + tile * SUMS_PER_TILE + row * TILE_TOKENS;
                if (tokens - tile * TILE_TOKENS > TILE_TOKENS / 2) {
                    multiply_tile<Pairs>(widened, STEP, 1, x, depth, to, k > 0);
                } else {
                    multiply_tile<Pairs, TILE_VECS / 2>(widened, STEP, 1, x, depth, to, k > 0);
                }
            }
        }
    }
}

// Sums a panel for many tiles of tokens. All its rows are widened one step of STEP_DEPTH inputs at
// a time, and each step serves every tile. Each tile also prefetches its share of the next step.
template <class W, bool Pairs>
void sum_panel_by_steps(const Weight& weight, i64 first_row, i64 rows, const float* tiles,
                        i64 tokens, float* widened, float* sums) {
    using Stored = std::conditional_t<Pairs, bf16, W>;
    constexpr i64 LINE_ELEMENTS = CACHE_LINE_BYTES / sizeof(Stored);
    constexpr i64 INPUTS_PER_STEP = STEP_DEPTH << Pairs;
    constexpr i64 INPUTS_PER_STRIP = INPUTS_PER_STEP * TILE_ROWS / TILED_PANEL_ROWS;
    // The panel starts at one of these, depending on whether the inputs of a row are contiguous.
    const W* row_major = (const W*)weight.data + first_row * weight.output_stride;
    const Stored* column_major = (const Stored*)weight.data + first_row;
    i64 num_tiles = ceil_div(tokens, TILE_TOKENS);
    i64 tile_floats = round_up(weight.inputs, LANES) * TILE_TOKENS;

    for (i64 k = 0; k < weight.inputs; k += STEP_DEPTH) {
        i64 depth = std::min(STEP_DEPTH, weight.inputs - k);
        if (weight.input_stride == 1) {
            for (i64 row = 0; row < rows; row++) {
                const W* from = row_major + row * weight.output_stride + k;
                widen(widened + row * STEP_PITCH, from, depth);
            }
        } else {
            for (i64 i = 0; i < depth; i++) {
                for (i64 row = 0; row < rows; row += LANES) {
                    const Stored* from = column_major + row;
                    vec line = load_line<Pairs>(from, weight.input_stride, k + i, rows - row);
                    store(widened + i * TILED_PANEL_ROWS + row, line);
                }
            }
        }

        for (i64 tile = 0; tile < num_tiles; tile++) {
            const float* x = tiles + tile * tile_floats + k * TILE_TOKENS;
            for (i64 row = 0; row < rows; row += TILE_ROWS) {
                float* to = sums + tile * SUMS_PER_TILE + row * TILE_TOKENS;
                if (weight.input_stride != 1) {
                    i64 next_step = (k + STEP_DEPTH) << Pairs;
                    i64 input = row / TILE_ROWS * INPUTS_PER_STRIP + tile;
                    for (i64 n = tile; n < INPUTS_PER_STRIP; input += num_tiles, n += num_tiles) {
                        for (i64 i = 0; i < rows + LINE_ELEMENTS; i += LINE_ELEMENTS) {
                            prefetch(column_major + (next_step + input) * weight.input_stride + i);
                        }
                    }
                    multiply_tile<Pairs>(widened + row, 1, TILED_PANEL_ROWS, x, depth, to, k > 0);
                    continue;
                }
                for (i64 next = row + tile; next < row + TILE_ROWS; next += num_tiles) {
                    for (i64 i = 0; i < STEP_DEPTH; i += CACHE_LINE_BYTES / sizeof(W)) {
                        prefetch(row_major + next * weight.output_stride + k + STEP_DEPTH + i);
                    }
                }
                const float* strip = widened + row * STEP_PITCH;
                multiply_tile<Pairs>(strip, STEP_PITCH, 1, x, depth, to, k > 0);
            }
        }
    }
}

// Chooses the strategy for a weight whose elements are of type W. Returns a read status.
template <class W, bool Pairs>
int multiply(const Workspace& workspace, const Weight& weight, const Input& x, i64 tokens,
             const Output& out) {
    i64 max_dot_tokens = weight.input_stride == 1 ? MAX_DOT_TOKENS : FEW_TOKENS;
    if (tokens > max_dot_tokens || x.input_stride != 1) {
        auto pack = [&](i64 first_token, i64 block_tokens) {
            pack_tokens<Pairs>(workspace, x, first_token, block_tokens, weight.inputs);
        };
        auto sum_panel = [&](i64 first_row, i64 rows, const float* tiles, i64 task_tokens,
                             float* scratch, float* sums) {
            bool use_strips = weight.input_stride == 1 && task_tokens <= MAX_STRIP_TOKENS;
            auto sum = use_strips ? sum_panel_by_strips<W, Pairs> : sum_panel_by_steps<W, Pairs>;
            sum(weight, first_row, rows, tiles, task_tokens, scratch, sums);
        };
        TokenLayout layout = Pairs ? PAIR_TILES : FLOAT_TILES;
        i64 tile_floats = round_up(weight.inputs, LANES) * TILE_TOKENS;
        for_each_tiled_panel(workspace, weight.outputs, layout, tile_floats, tokens, out, pack,
                             sum_panel);
        return 0;
    }
    widen_tokens(workspace, x, tokens, weight.inputs);
    if (weight.input_stride == 1) {
        return multiply_row_major<W, Pairs>(workspace, weight, tokens, out);
    }
    multiply_column_major<W>(workspace, weight, tokens, out);
    return 0;
}

}  // namespace

// Writes x @ weight.T + bias to `out`, or adds it. `same_x` promises that the previous call had
// this very `x`. Returns a status, as read_fully does.
EXPORT i64 outsize_matmul(const Workspace* workspace, const Weight* stored_weight, const char* x,
                          i64 x_dtype, i64 x_token_stride, i64 x_input_stride, i64 tokens,
                          char* out, i64 out_dtype, i64 out_stride, const char* bias, i64 add,
                          i64 same_x) {
    Weight weight = *stored_weight;
    Input input{x, x_dtype, x_token_stride, x_input_stride};
    if (!same_x) workspace->token_layout = NO_TOKENS;
    Output output{out, out_dtype, out_stride, bias, add != 0};
    if constexpr (HAS_PAIRS) {
        bool are_bf16 = weight.dtype == BFLOAT16 && x_dtype == BFLOAT16;
        bool weight_can_pair =
            weight.input_stride == 1 ? weight.output_stride % 2 == 0 : tokens > FEW_TOKENS;
        bool x_can_pair = x_input_stride != 1 || x_token_stride % 2 == 0;
        if (are_bf16 && weight.inputs % 2 == 0 && weight_can_pair && x_can_pair) {
            // From here on, two bf16 values travel as the bits of one float.
            weight.inputs /= 2;
            weight.output_stride /= 2;
            Input pairs{x, FLOAT32, x_token_stride / 2, x_input_stride};
            return multiply<float, true>(*workspace, weight, pairs, tokens, output);
        }
    }
    int status = 0;
    with_type(weight.dtype, [&](auto type) {
        status = multiply<decltype(type), false>(*workspace, weight, input, tokens, output);
    });
    return status;
}

// Multiplies each head of `x` by its own weight. Everything has the dtype of the weights, which are
// like the first one and lie `weight_head_stride` elements apart.
EXPORT void outsize_matmul_heads(const Workspace* workspace, const Weight* first_weight,
                                 i64 weight_head_stride, i64 heads, const char* x,
                                 i64 x_token_stride, i64 x_head_stride, i64 tokens, char* out,
                                 i64 out_token_stride, i64 out_head_stride) {
    Weight weight = *first_weight;
    i64 item_bytes = weight.dtype == FLOAT32 ? 4 : 2;
    for (i64 head = 0; head < heads; head++) {
        outsize_matmul(workspace, &weight, x, weight.dtype, x_token_stride, 1, tokens, out,
                       weight.dtype, out_token_stride, nullptr, false, false);
        weight.data += weight_head_stride * item_bytes;
        x += x_head_stride * item_bytes;
        out += out_head_stride * item_bytes;
    }
    workspace->token_layout = NO_TOKENS;
}
