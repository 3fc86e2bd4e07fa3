// The small steps between the matmuls, each as one call in place of several torch operations.
#include "threads.h"

namespace {

// Shares rows among the threads only when there are enough to pay for waking them.
template <class Row> void for_rows(const Workspace& space, i64 rows, i64 width, Row row) {
    i64 step = ceil_div(1 << 16, width);
    space.run(ceil_div(rows, step), [&](i64 task, float*) {
        for (i64 r = task * step; r < std::min(rows, (task + 1) * step); r++) row(r);
    });
}

}  // namespace

// out = x / sqrt(mean(x^2) + epsilon) * weight, on contiguous rows.
EXPORT void outsize_rms_norm(const Workspace* space, i64 dtype, const char* x, const char* weight, char* out, i64 rows,
                             i64 width, double epsilon) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_rows(*space, rows, width, [&](i64 r) {
            const T* from = (const T*)x + r * width;
            vec squares = {};
            for (i64 i = 0; i < width; i += LANES) {
                vec v = load(from + i, width - i);
                squares += v * v;
            }
            float scale = 1 / std::sqrt(sum(squares) / width + float(epsilon));
            for (i64 i = 0; i < width; i += LANES) {
                vec scaled = load(from + i, width - i) * scale * load((const T*)weight + i, width - i);
                store((T*)out + r * width + i, scaled, width - i);
            }
        });
    });
}

// out = x * cos + rotate_half(x) * sin. x and out are [tokens][heads][dim]; cos and sin are [tokens][dim].
EXPORT void outsize_rotate(const Workspace* space, i64 dtype, const char* x, const char* cos, const char* sin,
                           char* out, i64 tokens, i64 heads, i64 dim) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        i64 half = dim / 2;
        for_rows(*space, tokens * heads, dim, [&](i64 r) {
            const T *from = (const T*)x + r * dim, *c = (const T*)cos + r / heads * dim, *s = (const T*)sin + r / heads * dim;
            T* to = (T*)out + r * dim;
            for (i64 i = 0, j = half; i < half; i += LANES, j += LANES) {
                i64 left = half - i;
                vec low = load(from + i, left), high = load(from + j, left);
                store(to + i, low * load(c + i, left) - high * load(s + i, left), left);
                store(to + j, high * load(c + j, left) + low * load(s + j, left), left);
            }
        });
    });
}

// gate = silu(gate) * up, in place.
EXPORT void outsize_silu_gate(const Workspace* space, i64 dtype, char* gate, const char* up, i64 rows, i64 width) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_rows(*space, rows, width, [&](i64 r) {
            for (i64 i = 0; i < width; i += LANES) {
                T* at = (T*)gate + r * width + i;
                vec g = load(at, width - i), silu = g / (1.f + exp(-max(g, splat(-88.f))));
                store(at, silu * load((const T*)up + r * width + i, width - i), width - i);
            }
        });
    });
}
