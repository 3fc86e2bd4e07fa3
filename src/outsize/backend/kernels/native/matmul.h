// What the matmuls with plain and with quantized weights share: laying out the tokens, and dealing
// the weight's rows to the threads.
//
// A row of the weight gives one output, and k counts the inputs that are summed over. A panel is
// the run of rows that one task takes. There are two strategies:
// - With few tokens, memory is the limit. Each weight goes straight to a register, and is used in a
//   dot product with each token.
// - With many, the tokens are packed into tiles once, and the weights are widened into a thread's
//   cache and multiplied as tile.h describes.
#pragma once
#include <cerrno>
#include <type_traits>

#include "threads.h"
#include "tile.h"

#if !defined(_WIN32)
#include <unistd.h>
#endif

// These are for few tokens, and are mirrored in library.py.
constexpr i64 FEW_TOKENS = 8;
constexpr i64 PANEL_BYTES = 512 << 10;
constexpr i64 MAX_PANEL_ROWS = 512;
constexpr i64 PANEL_ROW_MULTIPLE = 4;
// for_each_panel takes so many floats of a thread's scratch, for the sums and the panel.
constexpr i64 PANEL_SCRATCH_FLOATS = FEW_TOKENS * MAX_PANEL_ROWS + PANEL_BYTES / 4;
constexpr int DOT_PREFETCH_BYTES = 2048;

// These are for many tokens.
constexpr i64 MAX_STRIP_TOKENS = 64;  // Up to here, the speed of memory still matters.
constexpr i64 STEP_DEPTH = 256;       // So many inputs of a packed tile stay in L1.
constexpr i64 STEP_PITCH = STEP_DEPTH + 16;  // This keeps a tile's rows in different cache sets.
constexpr i64 MIN_TILED_PANEL_ROWS = 24;
constexpr i64 TILED_PANEL_ROWS = 96;
constexpr i64 MAX_PACKED_TOKENS = 512;
constexpr i64 SUMS_PER_TILE = TILED_PANEL_ROWS * TILE_TOKENS;

// An unquantized weight, mirrored in library.py. Strides count elements, and one of the two is 1.
struct Weight {
    // If this is null, the weight is read from `file`. That takes few tokens and contiguous rows.
    const char* data;
    i64 dtype;
    i64 outputs;
    i64 inputs;
    i64 output_stride;
    i64 input_stride;
    i64 file;
    i64 file_offset;
};

// The tokens. Strides count elements, and one of the two is 1.
struct Input {
    const char* data;
    i64 dtype;
    i64 token_stride;
    i64 input_stride;
};

struct Output {
    char* data;
    i64 dtype;
    i64 token_stride;
    const char* bias;  // It has the same dtype, and may be null.
    bool add;
    float factor = 1;  // It multiplies the sums, and not the bias.

    // Finishes min(count, LANES) outputs of one token, from `first_output` on.
    INLINE void write(i64 token, i64 first_output, vec values, i64 count) const {
        values *= factor;
        with_type(dtype, [&](auto type) {
            using T = decltype(type);
            T* to = (T*)data + token * token_stride + first_output;
            if (bias) values += load((const T*)bias + first_output, count);
            store(to, add ? values + load(to, count) : values, count);
        });
    }
};

// The rows of a weight, as bytes.
struct StoredRows {
    const char* data;  // If this is null, they are in `file`.
    i64 file;
    i64 file_offset;
    i64 count;
    i64 stride_bytes;
    i64 row_bytes;
};

// Computes the dot products of Tokens widened tokens with Rows rows that lie `row_gap` rows apart.
// They go to sums[token * MAX_PANEL_ROWS + row * row_gap].
template <int Rows, int Tokens, bool Pairs, class W>
INLINE void dot(const W* weights, i64 row_stride, i64 row_gap, const float* x, i64 depth,
                float* sums) {
    constexpr i64 LINE_ELEMENTS = std::max<i64>(CACHE_LINE_BYTES / sizeof(W), LANES);
    i64 x_stride = round_up(depth, LANES);
    i64 k = 0;
    vec totals[Rows][Tokens] = {};
    auto add_vector = [&](i64 input, i64 count) {
        UNROLL for (int row = 0; row < Rows; row++) {
            vec loaded = load(weights + row * row_gap * row_stride + input, count);
            UNROLL for (int token = 0; token < Tokens; token++) {
                vec inputs = load(x + token * x_stride + input);
                totals[row][token] = multiply_add<Pairs>(totals[row][token], loaded, inputs);
            }
        }
    };
    for (; k + LINE_ELEMENTS <= depth; k += LINE_ELEMENTS) {
        UNROLL for (int row = 0; row < Rows; row++) {
            prefetch(weights + row * row_gap * row_stride + k + DOT_PREFETCH_BYTES / sizeof(W));
        }
        UNROLL for (int i = 0; i < LINE_ELEMENTS; i += LANES) {
            add_vector(k + i, LANES);
        }
    }
    for (; k < depth; k += LANES) {
        add_vector(k, depth - k);
    }
    UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int token = 0; token < Tokens; token++) {
            sums[token * MAX_PANEL_ROWS + row * row_gap] = sum_lanes(totals[row][token]);
        }
    }
}

// Does what `dot` does for any number of tokens, as many at a time as the registers hold.
template <int Rows, bool Pairs, class W>
INLINE void dot_all_tokens(const W* weights, i64 row_stride, i64 row_gap, const float* x,
                           i64 tokens, i64 depth, float* sums) {
    constexpr int GROUP = LANES == 16 ? 4 : 2;
    i64 x_stride = round_up(depth, LANES);
    i64 token = 0;
    for (; token + GROUP <= tokens; token += GROUP) {
        dot<Rows, GROUP, Pairs>(weights, row_stride, row_gap, x + token * x_stride, depth,
                                sums + token * MAX_PANEL_ROWS);
    }
    for (; token < tokens; token++) {
        dot<Rows, 1, Pairs>(weights, row_stride, row_gap, x + token * x_stride, depth,
                            sums + token * MAX_PANEL_ROWS);
    }
}

// Reads `count` bytes. Returns a status, which is 0, an errno, or -1 if the file ends first.
inline int read_fully(i64 file, char* to, i64 count, i64 offset) {
#if defined(_WIN32)
    return ENOSYS;
#else
    while (count > 0) {
        i64 bytes_read = pread(file, to, count, offset);
        if (bytes_read == 0) return -1;
        if (bytes_read < 0 && errno != EINTR) return errno;
        if (bytes_read > 0) {
            to += bytes_read;
            offset += bytes_read;
            count -= bytes_read;
        }
    }
    return 0;
#endif
}

// Converts few tokens to floats, one after another, in the shared memory.
inline void widen_tokens(const Workspace& workspace, const Input& x, i64 tokens, i64 depth) {
    workspace.token_layout = NO_TOKENS;
    with_type(x.dtype, [&](auto type) {
        auto* from = (const decltype(type)*)x.data;
        for (i64 token = 0; token < tokens; token++) {
            float* to = workspace.shared() + token * round_up(depth, LANES);
            widen(to, from + token * x.token_stride, depth);
        }
    });
}

// Runs a matmul of few tokens, in panels whose rows are a multiple of `row_multiple`.
//
// sum_panel(panel, first_row, rows, sums) must fill sums[token * MAX_PANEL_ROWS + row]. If the
// weight is in a file, each thread reads a panel into its own cache and uses it there. Returns a
// status, as read_fully does.
template <class SumPanel>
int for_each_panel(const Workspace& workspace, const StoredRows& stored, i64 row_multiple,
                   i64 tokens, const Output& out, SumPanel sum_panel) {
    i64 rows_that_fit = PANEL_BYTES / std::max<i64>(stored.stride_bytes, 1);
    i64 max_rows = std::clamp<i64>(rows_that_fit, row_multiple, MAX_PANEL_ROWS);
    max_rows = max_rows / row_multiple * row_multiple;
    i64 min_rows = round_up(max_rows / 4, row_multiple);
    std::atomic<int> status{0};
    auto bounds = workspace.task_bounds(stored.count, min_rows, max_rows, row_multiple);
    workspace.run(bounds.size() - 1, [&](i64 task, float* sums) {
        i64 first_row = bounds[task];
        i64 rows = bounds[task + 1] - first_row;
        i64 offset = first_row * stored.stride_bytes;
        char* buffer = (char*)(sums + FEW_TOKENS * MAX_PANEL_ROWS);
        if (!stored.data) {
            i64 bytes = (rows - 1) * stored.stride_bytes + stored.row_bytes;
            if (int error = read_fully(stored.file, buffer, bytes, stored.file_offset + offset)) {
                status = error;
                return;
            }
        }
        sum_panel(stored.data ? stored.data + offset : buffer, first_row, rows, sums);
        for (i64 token = 0; token < tokens; token++) {
            for (i64 row = 0; row < rows; row += LANES) {
                vec values = load(sums + token * MAX_PANEL_ROWS + row);
                out.write(token, first_row + row, values, rows - row);
            }
        }
    });
    return status;
}

// Packs `tokens` tokens, from `first_token` on, into tiles in the shared memory.
template <bool Pairs>
void pack_tokens(const Workspace& workspace, const Input& x, i64 first_token, i64 tokens,
                 i64 depth) {
    constexpr i64 TASK_LINES = 16;
    i64 tile_floats = round_up(depth, LANES) * TILE_TOKENS;
    with_type(x.dtype, [&](auto type) {
        using T = decltype(type);
        if (x.input_stride == 1) {
            workspace.run(ceil_div(tokens, TILE_TOKENS), [&](i64 tile, float*) {
                i64 tile_start = tile * TILE_TOKENS;
                const T* from = (const T*)x.data + (first_token + tile_start) * x.token_stride;
                pack_tile(workspace.shared() + tile * tile_floats, tokens - tile_start, depth,
                          [&](i64 token) { return from + token * x.token_stride; });
            });
            return;
        }
        // The tokens are next to each other already, so nothing has to be transposed.
        auto* from = (const std::conditional_t<Pairs, bf16, T>*)x.data + first_token;
        workspace.run(ceil_div(depth, TASK_LINES), [&](i64 task, float*) {
            for (i64 token = 0; token < round_up(tokens, TILE_TOKENS); token += LANES) {
                for (i64 k = task * TASK_LINES; k < std::min(depth, (task + 1) * TASK_LINES); k++) {
                    vec line = load_line<Pairs>(from + token, x.input_stride, k, tokens - token);
                    float* tile = workspace.shared() + token / TILE_TOKENS * tile_floats;
                    store(tile + k * TILE_TOKENS + token % TILE_TOKENS, line);
                }
            }
        });
    });
}

// Runs a matmul of many tokens, taking as many at a time as the shared memory holds.
//
// pack(first_token, tokens) must lay those out there, in tiles of `tile_floats` each. Then the
// threads share out the weight's rows. sum_panel(first_row, rows, tiles, tokens, scratch, sums)
// must fill sums[tile * SUMS_PER_TILE + row * TILE_TOKENS + token].
template <class Pack, class SumPanel>
void for_each_tiled_panel(const Workspace& workspace, i64 outputs, TokenLayout layout,
                          i64 tile_floats, i64 tokens, const Output& out, Pack pack,
                          SumPanel sum_panel) {
    i64 tiles_that_fit = workspace.shared_bytes / (tile_floats * 4);
    i64 max_tiles = std::min(MAX_PACKED_TOKENS / TILE_TOKENS, tiles_that_fit);
    i64 total_tiles = ceil_div(tokens, TILE_TOKENS);
    i64 num_blocks = ceil_div(total_tiles, max_tiles);
    i64 max_block_tokens = ceil_div(total_tiles, num_blocks) * TILE_TOKENS;
    auto bounds = workspace.task_bounds(outputs, MIN_TILED_PANEL_ROWS, TILED_PANEL_ROWS, TILE_ROWS);
    i64 num_panels = bounds.size() - 1;

    for (i64 block_start = 0; block_start < tokens; block_start += max_block_tokens) {
        i64 block_tokens = std::min(max_block_tokens, tokens - block_start);
        i64 block_tiles = ceil_div(block_tokens, TILE_TOKENS);
        bool is_packed_already = block_tokens >= tokens && workspace.token_layout == layout;
        if (!is_packed_already) pack(block_start, block_tokens);
        workspace.token_layout = layout;

        // With fewer panels than threads, the tokens are shared out too.
        i64 task_tiles = ceil_div(block_tiles, ceil_div(workspace.threads, num_panels));
        i64 num_tasks = num_panels * ceil_div(block_tiles, task_tiles);
        workspace.run(num_tasks, [&](i64 task, float* scratch) {
            i64 panel = task % num_panels;
            i64 first_row = bounds[panel];
            i64 rows = bounds[panel + 1] - first_row;
            i64 first_tile = task / num_panels * task_tiles;
            i64 tokens_left = block_tokens - first_tile * TILE_TOKENS;
            i64 task_tokens = std::min(task_tiles * TILE_TOKENS, tokens_left);
            i64 first_token = block_start + first_tile * TILE_TOKENS;
            const float* tiles = workspace.shared() + first_tile * tile_floats;
            float* sums = scratch + TILED_PANEL_ROWS * STEP_PITCH;
            sum_panel(first_row, rows, tiles, task_tokens, scratch, sums);

            for (i64 start = 0; start < task_tokens; start += TILE_TOKENS, sums += SUMS_PER_TILE) {
                i64 tile_tokens = std::min<i64>(TILE_TOKENS, task_tokens - start);
                unpack_tile(sums, tile_tokens, rows, [&](i64 token, i64 row, vec values) {
                    out.write(first_token + start + token, first_row + row, values, rows - row);
                });
            }
        });
    }
}
