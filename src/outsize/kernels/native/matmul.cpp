// out[t][n] = sum over k of x[t][k] * weight[n][k], on weights as stored, summed in fp32.
#include <cerrno>
#include <type_traits>

#include "threads.h"
#include "tile.h"

#if !defined(_WIN32)
#include <unistd.h>
#endif

// Mirrored in library.py. Strides count elements, and one of the two is 1.
struct Weight {
    const char* data;  // null: read it from `file`, which only a row-major weight and few tokens may
    i64 dtype, outputs, inputs, output_stride, input_stride, file, file_offset;
};

namespace {

constexpr i64 FEW_TOKENS = 8;  // up to here, memory is the limit, and weights go straight to registers
constexpr i64 STRIP_TOKENS = 64;  // up to here, it still matters
constexpr i64 PANEL_BYTES = 512 << 10;
constexpr i64 MOST_ROWS = 512;  // in such a panel
constexpr i64 DEPTH = 256;  // of one step of the tiled product: a packed tile of tokens stays in L1
constexpr i64 PITCH = DEPTH + 16;  // keeps the rows of a tile in different cache sets
constexpr i64 PANEL_ROWS = 96;
constexpr i64 BLOCK_TOKENS = 512;

struct Input {
    const char* data;
    i64 dtype, stride, step;  // between tokens and between inputs, in elements; one of the two is 1
};

struct Output {
    char* data;
    i64 dtype, stride;
    const char* bias;  // of the same dtype, or null
    bool add;

    INLINE void write(i64 token, i64 column, vec values, i64 count) const {
        with_type(dtype, [&](auto type) {
            using T = decltype(type);
            T* at = (T*)data + token * stride + column;
            if (bias) values += load((const T*)bias + column, count);
            store(at, add ? values + load(at, count) : values, count);
        });
    }
};

// sums[t][r * gap] for Tokens tokens, and Rows weight rows that lie `gap` rows apart.
template <int Rows, int Tokens, bool Pairs, class W>
INLINE void dot(const W* w, i64 stride, i64 gap, const float* x, i64 depth, float* sums) {
    constexpr i64 LINE = std::max<i64>(64 / sizeof(W), LANES);
    i64 x_stride = round_up(depth, LANES), k = 0;
    vec total[Rows][Tokens] = {};
    auto step = [&](i64 at, i64 count) {
        UNROLL for (int r = 0; r < Rows; r++) {
            vec weights = load(w + r * gap * stride + at, count);
            UNROLL for (int t = 0; t < Tokens; t++)
                total[r][t] = multiply_add<Pairs>(total[r][t], weights, load(x + t * x_stride + at));
        }
    };
    for (; k + LINE <= depth; k += LINE) {
        UNROLL for (int r = 0; r < Rows; r++) prefetch(w + r * gap * stride + k + 2048 / sizeof(W));
        UNROLL for (int i = 0; i < LINE; i += LANES) step(k + i, LANES);
    }
    for (; k < depth; k += LANES) step(k, depth - k);
    UNROLL for (int r = 0; r < Rows; r++)
        UNROLL for (int t = 0; t < Tokens; t++) sums[t * MOST_ROWS + r * gap] = sum(total[r][t]);
}

template <int Rows, bool Pairs, class W>
INLINE void dot_all_tokens(const W* w, i64 stride, i64 gap, const float* x, i64 tokens, i64 depth, float* sums) {
    constexpr int MOST = LANES == 16 ? 4 : 2;  // that the registers hold
    i64 x_stride = round_up(depth, LANES), t = 0;
    for (; t + MOST <= tokens; t += MOST)
        dot<Rows, MOST, Pairs>(w, stride, gap, x + t * x_stride, depth, sums + t * MOST_ROWS);
    for (; t < tokens; t++) dot<Rows, 1, Pairs>(w, stride, gap, x + t * x_stride, depth, sums + t * MOST_ROWS);
}

// Returns 0, an errno, or -1 at the end of the file.
int read_fully(i64 file, char* to, i64 count, i64 offset) {
#if defined(_WIN32)
    return ENOSYS;
#else
    while (count > 0) {
        i64 got = pread(file, to, count, offset);
        if (got == 0) return -1;
        if (got < 0 && errno != EINTR) return errno;
        if (got > 0) to += got, offset += got, count -= got;
    }
    return 0;
#endif
}

// Few tokens, row-major weights. From a file, each thread reads a panel into its own cache and uses it there.
template <class W, bool Pairs>
int multiply_rows(const Workspace& space, const Weight& w, i64 tokens, const Output& out) {
    i64 row_bytes = w.output_stride * sizeof(W);
    i64 rows = std::clamp<i64>(PANEL_BYTES / std::max<i64>(row_bytes, 1) / 4 * 4, 4, MOST_ROWS);
    std::atomic<int> failure{0};
    auto cuts = space.cuts(w.outputs, round_up(rows / 4, 4), rows, 4);
    space.run(cuts.size() - 1, [&](i64 panel, float* sums) {
        i64 first = cuts[panel], count = cuts[panel + 1] - first;
        const W* weights = (W*)(sums + FEW_TOKENS * MOST_ROWS);
        if (w.data) {
            weights = (const W*)(w.data + first * row_bytes);
        } else {
            i64 bytes = (count - 1) * row_bytes + w.inputs * sizeof(W);
            if (int error = read_fully(w.file, (char*)weights, bytes, w.file_offset + first * row_bytes)) {
                failure = error;
                return;
            }
        }
        // The panel's quarters are four long streams. Four neighbouring rows would be too short for the prefetcher.
        i64 r, stride = w.output_stride, gap = count / 4;
        for (r = 0; r < gap; r++)
            dot_all_tokens<4, Pairs>(weights + r * stride, stride, gap, space.shared(), tokens, w.inputs, sums + r);
        for (r = 4 * gap; r < count; r++)
            dot_all_tokens<1, Pairs>(weights + r * stride, stride, 0, space.shared(), tokens, w.inputs, sums + r);
        for (i64 t = 0; t < tokens; t++)
            for (r = 0; r < count; r += LANES) out.write(t, first + r, load(sums + t * MOST_ROWS + r), count - r);
    });
    return failure;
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

constexpr i64 SUMS = PANEL_ROWS * TILE_TOKENS;  // of one tile of tokens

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

// One thread's share of the tiled product: some weight rows times some packed tiles of tokens.
template <class W, bool Pairs>
void multiply_panel(const Weight& w, i64 first, i64 rows, const float* packed, i64 first_token, i64 tokens,
                    const Output& out, float* scratch) {
    float* sums = scratch + PANEL_ROWS * PITCH;
    auto sum = w.input_stride == 1 && tokens <= STRIP_TOKENS ? sum_strips<W, Pairs> : sum_steps<W, Pairs>;
    sum(w, first, rows, packed, tokens, scratch, sums);
    for (i64 t = 0; t * TILE_TOKENS < tokens; t++)
        unpack_tokens(sums + t * SUMS, std::min<i64>(TILE_TOKENS, tokens - t * TILE_TOKENS), rows,
                      [&](i64 token, i64 r, vec values) {
                          out.write(first_token + t * TILE_TOKENS + token, first + r, values, rows - r);
                      });
}

// Lays `count` tokens, from `start`, into tiles in the shared workspace.
template <bool Pairs> void pack(const Workspace& space, const Input& x, i64 start, i64 count, i64 depth) {
    constexpr i64 STEPS = 16;
    i64 tile_floats = round_up(depth, LANES) * TILE_TOKENS;
    with_type(x.dtype, [&](auto type) {
        using T = decltype(type);
        if (x.step == 1) {
            return space.run(ceil_div(count, TILE_TOKENS), [&](i64 t, float*) {
                const T* from = (const T*)x.data + (start + t * TILE_TOKENS) * x.stride;
                pack_tokens(space.shared() + t * tile_floats, count - t * TILE_TOKENS, depth,
                            [&](i64 token) { return from + token * x.stride; });
            });
        }
        auto* from = (const std::conditional_t<Pairs, bf16, T>*)x.data + start;
        space.run(ceil_div(depth, STEPS), [&](i64 task, float*) {
            for (i64 t = 0; t < round_up(count, TILE_TOKENS); t += LANES)
                for (i64 k = task * STEPS; k < std::min(depth, (task + 1) * STEPS); k++)
                    store(space.shared() + t / TILE_TOKENS * tile_floats + k * TILE_TOKENS + t % TILE_TOKENS,
                          load_step<Pairs>(from + t, x.step, k, count - t));
        });
    });
}

// Many tokens: pack a block of them once, and let the threads share out the weight rows.
template <class W, bool Pairs>
void multiply_tiles(const Workspace& space, const Weight& w, const Input& x, i64 tokens, const Output& out) {
    i64 tile_floats = round_up(w.inputs, LANES) * TILE_TOKENS;
    i64 most_tiles = std::min(BLOCK_TOKENS / TILE_TOKENS, SHARED_BYTES / (tile_floats * 4));
    i64 all_tiles = ceil_div(tokens, TILE_TOKENS);
    i64 block = ceil_div(all_tiles, ceil_div(all_tiles, most_tiles)) * TILE_TOKENS;
    auto cuts = space.cuts(w.outputs, 24, PANEL_ROWS, TILE_ROWS);
    i64 panels = cuts.size() - 1;
    for (i64 start = 0; start < tokens; start += block) {
        i64 count = std::min(block, tokens - start), tiles = ceil_div(count, TILE_TOKENS);
        bool still_packed = count == tokens && space.packed == 1 + Pairs;
        space.packed = 1 + Pairs;
        if (!still_packed) pack<Pairs>(space, x, start, count, w.inputs);
        i64 share = ceil_div(tiles, ceil_div(space.threads, panels));  // with few rows, share out the tokens too
        space.run(panels * ceil_div(tiles, share), [&](i64 task, float* scratch) {
            i64 first = cuts[task % panels], t = task / panels * share;
            multiply_panel<W, Pairs>(w, first, cuts[task % panels + 1] - first, space.shared() + t * tile_floats,
                                     start + t * TILE_TOKENS, std::min(share * TILE_TOKENS, count - t * TILE_TOKENS),
                                     out, scratch);
        });
    }
}

template <class W, bool Pairs>
int multiply(const Workspace& space, const Weight& w, const Input& x, i64 tokens, const Output& out) {
    if (tokens > FEW_TOKENS || x.step != 1) return multiply_tiles<W, Pairs>(space, w, x, tokens, out), 0;
    with_type(x.dtype, [&](auto type) {
        auto* from = (const decltype(type)*)x.data;
        for (i64 t = 0; t < tokens; t++)
            widen(space.shared() + t * round_up(w.inputs, LANES), from + t * x.stride, w.inputs);
    });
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
