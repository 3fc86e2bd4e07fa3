// The small operations between the matmuls. Each is one call in place of several of torch's.
#include "threads.h"

namespace {

constexpr i64 MIN_TASK_ELEMENTS = 1 << 16;  // Fewer would not pay for waking a thread.

// Calls process_row(row) for each row, on several threads if there is enough work.
template <class ProcessRow>
void for_each_row(const Workspace& workspace, i64 rows, i64 width, ProcessRow process_row) {
    i64 task_rows = ceil_div(MIN_TASK_ELEMENTS, width);
    workspace.run(ceil_div(rows, task_rows), [&](i64 task, float*) {
        for (i64 row = task * task_rows; row < std::min(rows, (task + 1) * task_rows); row++) {
            process_row(row);
        }
    });
}

}  // namespace

// Computes out = x / sqrt(mean(x^2) + epsilon) * weight, on contiguous rows.
EXPORT void outsize_rms_norm(const Workspace* workspace, i64 dtype, const char* x,
                             const char* weight, char* out, i64 rows, i64 width, double epsilon) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_each_row(*workspace, rows, width, [&](i64 row) {
            const T* from = (const T*)x + row * width;
            vec squares = {};
            for (i64 i = 0; i < width; i += LANES) {
                vec values = load(from + i, width - i);
                squares += values * values;
            }
            float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(epsilon));
            for (i64 i = 0; i < width; i += LANES) {
                vec normalized = load(from + i, width - i) * scale;
                vec weighted = normalized * load((const T*)weight + i, width - i);
                store((T*)out + row * width + i, weighted, width - i);
            }
        });
    });
}

// Applies RoPE: out = x * cos + rotate_half(x) * sin.
// `x` and `out` are [tokens][heads][dim], and `cos` and `sin` are [tokens][dim].
EXPORT void outsize_rotate(const Workspace* workspace, i64 dtype, const char* x, const char* cos,
                           const char* sin, char* out, i64 tokens, i64 heads, i64 dim) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        i64 half = dim / 2;
        for_each_row(*workspace, tokens * heads, dim, [&](i64 row) {
            i64 token = row / heads;
            const T* from = (const T*)x + row * dim;
            const T* cosines = (const T*)cos + token * dim;
            const T* sines = (const T*)sin + token * dim;
            T* to = (T*)out + row * dim;
            // `i` runs through the first half of the head, and `j` through the second.
            for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
                i64 left = half - i;
                vec first = load(from + i, left);
                vec second = load(from + j, left);
                vec new_first = first * load(cosines + i, left) - second * load(sines + i, left);
                store(to + i, new_first, left);
                vec new_second = second * load(cosines + j, left) + first * load(sines + j, left);
                store(to + j, new_second, left);
            }
        });
    });
}

// Computes gate = silu(gate) * up, in place.
EXPORT void outsize_silu_gate(const Workspace* workspace, i64 dtype, char* gate, const char* up,
                              i64 rows, i64 width) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_each_row(*workspace, rows, width, [&](i64 row) {
            for (i64 i = 0; i < width; i += LANES) {
                T* target = (T*)gate + row * width + i;
                vec values = load(target, width - i);
                vec clamped = max(values, splat(-88.f));  // Our exp takes no more than 88.
                vec silu = values / (1.f + exp(-clamped));
                store(target, silu * load((const T*)up + row * width + i, width - i), width - i);
            }
        });
    });
}
