// What products with plain and quantized weights share: laying out the tokens, and sharing out the weight rows.
#pragma once
#include <cerrno>
#include <type_traits>

#include "threads.h"
#include "tile.h"

#if !defined(_WIN32)
#include <unistd.h>
#endif

constexpr i64 FEW_TOKENS = 8;  // up to here, memory is the limit, and weights go straight to registers
constexpr i64 STRIP_TOKENS = 64;  // up to here, it still matters
constexpr i64 PANEL_BYTES = 512 << 10;
constexpr i64 MOST_ROWS = 512;  // in such a panel
constexpr i64 DEPTH = 256;  // of one step of the tiled product: a packed tile of tokens stays in L1
constexpr i64 PITCH = DEPTH + 16;  // keeps the rows of a tile in different cache sets
constexpr i64 PANEL_ROWS = 96;
constexpr i64 BLOCK_TOKENS = 512;
constexpr i64 SUMS = PANEL_ROWS * TILE_TOKENS;  // of one tile of tokens

enum Layout : i64 { NONE, FLOATS, PAIRS, BYTES };  // of the tokens in the shared workspace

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
inline int read_fully(i64 file, char* to, i64 count, i64 offset) {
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

struct Rows {
    const char* data;  // null: they are in `file`
    i64 file, file_offset, count, stride_bytes, row_bytes;
};

constexpr i64 FREE_SCRATCH = FEW_TOKENS * MOST_ROWS + PANEL_BYTES / 4;  // the floats that by_panels uses

// Few tokens. sum(panel, first, count, sums) fills sums[token * MOST_ROWS + row] for a multiple of `step` rows.
// From a file, each thread reads a panel into its own cache and uses it there. Returns what read_fully does.
template <class Sum>
int by_panels(const Workspace& space, const Rows& w, i64 step, i64 tokens, const Output& out, Sum sum) {
    i64 rows = std::clamp<i64>(PANEL_BYTES / std::max<i64>(w.stride_bytes, 1), step, MOST_ROWS) / step * step;
    std::atomic<int> failure{0};
    auto cuts = space.cuts(w.count, round_up(rows / 4, step), rows, step);
    space.run(cuts.size() - 1, [&](i64 task, float* sums) {
        i64 first = cuts[task], count = cuts[task + 1] - first, skipped = first * w.stride_bytes;
        char* own = (char*)(sums + FEW_TOKENS * MOST_ROWS);
        i64 bytes = (count - 1) * w.stride_bytes + w.row_bytes;
        if (int error = w.data ? 0 : read_fully(w.file, own, bytes, w.file_offset + skipped)) {
            failure = error;
            return;
        }
        sum(w.data ? w.data + skipped : own, first, count, sums);
        for (i64 t = 0; t < tokens; t++)
            for (i64 r = 0; r < count; r += LANES) out.write(t, first + r, load(sums + t * MOST_ROWS + r), count - r);
    });
    return failure;
}

inline void widen_tokens(const Workspace& space, const Input& x, i64 tokens, i64 depth) {
    space.packed = NONE;
    with_type(x.dtype, [&](auto type) {
        auto* from = (const decltype(type)*)x.data;
        for (i64 t = 0; t < tokens; t++) widen(space.shared() + t * round_up(depth, LANES), from + t * x.stride, depth);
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

// Many tokens: lay_out(start, count) packs a block of them once, and the threads share out the weight rows.
// sum(first, rows, packed, tokens, panel, sums) fills sums[tile * SUMS + row * TILE_TOKENS + token].
template <class LayOut, class Sum>
void by_tiles(const Workspace& space, i64 outputs, Layout layout, i64 tile_floats, i64 tokens, const Output& out,
              LayOut lay_out, Sum sum) {
    i64 most_tiles = std::min(BLOCK_TOKENS / TILE_TOKENS, SHARED_BYTES / (tile_floats * 4));
    i64 all_tiles = ceil_div(tokens, TILE_TOKENS);
    i64 block = ceil_div(all_tiles, ceil_div(all_tiles, most_tiles)) * TILE_TOKENS;
    auto cuts = space.cuts(outputs, 24, PANEL_ROWS, TILE_ROWS);
    i64 panels = cuts.size() - 1;
    for (i64 start = 0; start < tokens; start += block) {
        i64 count = std::min(block, tokens - start), tiles = ceil_div(count, TILE_TOKENS);
        if (count < tokens || space.packed != layout) lay_out(start, count);
        space.packed = layout;
        i64 share = ceil_div(tiles, ceil_div(space.threads, panels));  // with few rows, share out the tokens too
        space.run(panels * ceil_div(tiles, share), [&](i64 task, float* panel) {
            i64 first = cuts[task % panels], rows = cuts[task % panels + 1] - first, tile = task / panels * share;
            i64 own = std::min(share * TILE_TOKENS, count - tile * TILE_TOKENS), before = start + tile * TILE_TOKENS;
            float* sums = panel + PANEL_ROWS * PITCH;
            sum(first, rows, space.shared() + tile * tile_floats, own, panel, sums);
            for (i64 t = 0; t < own; t += TILE_TOKENS, sums += SUMS)
                unpack_tokens(sums, std::min<i64>(TILE_TOKENS, own - t), rows, [&](i64 token, i64 r, vec values) {
                    out.write(before + t + token, first + r, values, rows - r);
                });
        });
    }
}
