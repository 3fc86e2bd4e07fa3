// out[t][n] = sum over k of x[t][k] * weight[n][k], on weights as stored, summed in fp32.
#include "product.h"

// Mirrored in library.py. Strides count elements, and one of the two is 1.
struct Weight {
    const char* data;  // null: read it from `file`, which only a row-major weight and few tokens may
    i64 dtype, outputs, inputs, output_stride, input_stride, file, file_offset;
};

namespace {

// Few tokens, row-major weights.
template <class W, bool Pairs>
int multiply_rows(const Workspace& space, const Weight& w, i64 tokens, const Output& out) {
    Rows rows{w.data, w.file, w.file_offset, w.outputs, w.output_stride * (i64)sizeof(W), w.inputs * (i64)sizeof(W)};
    return by_panels(space, rows, 4, tokens, out, [&](const char* panel, i64, i64 count, float* sums) {
        // The panel's quarters are four long streams. Four neighbouring rows would be too short for the prefetcher.
        const W* weights = (const W*)panel;
        i64 r, stride = w.output_stride, gap = count / 4;
        for (r = 0; r < gap; r++)
            dot_all_tokens<4, Pairs>(weights + r * stride, stride, gap, space.shared(), tokens, w.inputs, sums + r);
        for (r = 4 * gap; r < count; r++)
            dot_all_tokens<1, Pairs>(weights + r * stride, stride, 0, space.shared(), tokens, w.inputs, sums + r);
    });
}

// Few tokens, weights stored as [inputs][outputs].
template <class W> void multiply_columns(const Workspace& space, const Weight& w, i64 tokens, const Output& out) {
    constexpr i64 ROWS = 4;
    i64 width = std::min<i64>(round_up(ceil_div(w.outputs, space.threads), 64), 2048);
    i64 x_stride = round_up(w.inputs, LANES);
    space.run(ceil_div(w.outputs, width), [&](i64 panel, float* sums) {
        i64 first = panel * width, count = std::min(width, w.outputs - first);
        std::fill_n(sums, tokens * width, 0.f);
        for (i64 k = 0; k < w.inputs; k += ROWS) {
            const W* rows[ROWS];  // past the end, the last row again: its inputs are zero
            for (int r = 0; r < ROWS; r++)
                rows[r] = (const W*)w.data + std::min(k + r, w.inputs - 1) * w.input_stride + first;
            for (i64 t = 0; t < tokens; t++) {
                vec x[ROWS];
                UNROLL for (int r = 0; r < ROWS; r++) x[r] = splat(space.shared()[t * x_stride + k + r]);
                for (i64 n = 0; n < count; n += LANES) {
                    vec total = load(sums + t * width + n);
                    UNROLL for (int r = 0; r < ROWS; r++) {
                        prefetch(rows[r] + ROWS * w.input_stride + n);
                        total += x[r] * load(rows[r] + n, count - n);
                    }
                    store(sums + t * width + n, total);
                }
            }
        }
        for (i64 t = 0; t < tokens; t++)
            for (i64 n = 0; n < count; n += LANES) out.write(t, first + n, load(sums + t * width + n), count - n);
    });
}

// With few tiles of tokens, memory must keep up with the arithmetic. So the rows of one tile are read from end to end,
// as long streams, and widened a little at a time in L1.
template <class W, bool Pairs>
void sum_strips(const Weight& w, i64 first, i64 rows, const float* packed, i64 tokens, float* strip, float* sums) {
    constexpr i64 STEP = 256 / sizeof(W), LINE = 64 / sizeof(W), AHEAD = 512 / sizeof(W);
    const W* weights = (const W*)w.data + first * w.output_stride;
    i64 tile_floats = round_up(w.inputs, LANES) * TILE_TOKENS;
    for (i64 r = 0; r < rows; r += TILE_ROWS)
        for (i64 k = 0; k < w.inputs; k += STEP) {
            i64 depth = std::min(STEP, w.inputs - k);
            i64 ahead = k + AHEAD < w.inputs ? AHEAD : AHEAD - w.inputs + TILE_ROWS * w.output_stride;
            for (i64 i = 0; i < std::min<i64>(TILE_ROWS, rows - r); i++) {
                const W* row = weights + (r + i) * w.output_stride + k;
                UNROLL for (i64 line = 0; line < STEP; line += LINE) prefetch(row + ahead + line);
                if (depth == STEP) widen(strip + i * STEP, row, STEP);
                else widen(strip + i * STEP, row, depth);
            }
            for (i64 t = 0; t * TILE_TOKENS < tokens; t++) {
                const float* b = packed + t * tile_floats + k * TILE_TOKENS;
                float* c = sums + t * SUMS + r * TILE_TOKENS;
                if (tokens - t * TILE_TOKENS > TILE_TOKENS / 2) tile<Pairs>(strip, STEP, 1, b, depth, c, k > 0);
                else tile<Pairs, TILE_VECS / 2>(strip, STEP, 1, b, depth, c, k > 0);
            }
        }
}

// With many, all the rows are widened a step at a time, and each step serves every tile.
template <class W, bool Pairs>
void sum_steps(const Weight& w, i64 first, i64 rows, const float* packed, i64 tokens, float* panel, float* sums) {
    using Stored = std::conditional_t<Pairs, bf16, W>;
    const W* weights = (const W*)w.data + first * w.output_stride;
    const Stored* columns = (const Stored*)w.data + first;
    i64 tiles = ceil_div(tokens, TILE_TOKENS), tile_floats = round_up(w.inputs, LANES) * TILE_TOKENS;
    for (i64 k = 0; k < w.inputs; k += DEPTH) {
        i64 depth = std::min(DEPTH, w.inputs - k);
        if (w.input_stride == 1) {
            for (i64 r = 0; r < rows; r++) widen(panel + r * PITCH, weights + r * w.output_stride + k, depth);
        } else {
            for (i64 i = 0; i < depth; i++)
                for (i64 r = 0; r < rows; r += LANES)
                    store(panel + i * PANEL_ROWS + r, load_step<Pairs>(columns + r, w.input_stride, k + i, rows - r));
        }
        for (i64 t = 0; t < tiles; t++) {
            const float* b = packed + t * tile_floats + k * TILE_TOKENS;
            for (i64 r = 0; r < rows; r += TILE_ROWS) {
                float* c = sums + t * SUMS + r * TILE_TOKENS;
                // Each tile of tokens fetches its share of the next step's weights, behind the arithmetic.
                if (w.input_stride != 1) {
                    constexpr i64 LINES = DEPTH << Pairs, SHARE = LINES * TILE_ROWS / PANEL_ROWS;
                    for (i64 line = r / TILE_ROWS * SHARE + t, n = t; n < SHARE; line += tiles, n += tiles)
                        for (i64 i = 0; i < rows + 64 / (i64)sizeof(Stored); i += 64 / sizeof(Stored))
                            prefetch(columns + (((k + DEPTH) << Pairs) + line) * w.input_stride + i);
                    tile<Pairs>(panel + r, 1, PANEL_ROWS, b, depth, c, k > 0);
                    continue;
                }
                for (i64 row = r + t; row < r + TILE_ROWS; row += tiles)
                    for (i64 i = 0; i < DEPTH; i += 64 / sizeof(W))
                        prefetch(weights + row * w.output_stride + k + DEPTH + i);
                tile<Pairs>(panel + r * PITCH, PITCH, 1, b, depth, c, k > 0);
            }
        }
    }
}

template <class W, bool Pairs>
int multiply(const Workspace& space, const Weight& w, const Input& x, i64 tokens, const Output& out) {
    if (tokens > FEW_TOKENS || x.step != 1) {
        auto lay_out = [&](i64 start, i64 count) { pack<Pairs>(space, x, start, count, w.inputs); };
        auto sum = [&](i64 first, i64 rows, const float* packed, i64 count, float* panel, float* sums) {
            auto way = w.input_stride == 1 && count <= STRIP_TOKENS ? sum_strips<W, Pairs> : sum_steps<W, Pairs>;
            way(w, first, rows, packed, count, panel, sums);
        };
        i64 tile_floats = round_up(w.inputs, LANES) * TILE_TOKENS;
        return by_tiles(space, w.outputs, Pairs ? PAIRS : FLOATS, tile_floats, tokens, out, lay_out, sum), 0;
    }
    widen_tokens(space, x, tokens, w.inputs);
    if (w.input_stride == 1) return multiply_rows<W, Pairs>(space, w, tokens, out);
    return multiply_columns<W>(space, w, tokens, out), 0;
}

}  // namespace

// Fills out[:, :outputs], or adds to it. Returns what read_fully does.
EXPORT i64 outsize_matmul(const Workspace* space, const Weight* weight, const char* x, i64 x_dtype, i64 x_stride,
                          i64 x_step, i64 tokens, char* out, i64 out_dtype, i64 out_stride, const char* bias, i64 add,
                          i64 same_x) {
    Weight w = *weight;
    Input input{x, x_dtype, x_stride, x_step};
    if (!same_x) space->packed = 0;
    Output output{out, out_dtype, out_stride, bias, add != 0};
    if constexpr (HAS_PAIRS) {
        bool weight_pairs = w.input_stride == 1 ? w.output_stride % 2 == 0 : tokens > FEW_TOKENS;
        bool x_pairs = x_step != 1 || x_stride % 2 == 0;
        if (w.dtype == BFLOAT16 && x_dtype == BFLOAT16 && w.inputs % 2 == 0 && weight_pairs && x_pairs) {
            w.inputs /= 2, w.output_stride /= 2;  // two bf16 values travel as the bits of one float
            return multiply<float, true>(*space, w, {x, FLOAT32, x_stride / 2, x_step}, tokens, output);
        }
    }
    int error = 0;
    with_type(w.dtype, [&](auto type) {
        error = multiply<decltype(type), false>(*space, w, input, tokens, output);
    });
    return error;
}
