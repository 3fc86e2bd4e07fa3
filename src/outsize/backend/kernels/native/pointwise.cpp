// The small operations between the matmuls. Each is one call in place of several of torch's.
#include "pointwise.h"

// Computes out = x / sqrt(mean(x^2) + epsilon) * (weight + shift), and multiplies that by
// silu(gate) if there is a gate. The rows of `gate` and `out` are contiguous.
EXPORT void outsize_rms_norm(const Workspace* workspace, i64 dtype, const char* x, i64 x_stride,
                             const char* weight, const char* gate, char* out, i64 rows, i64 width,
                             double epsilon, double shift) {
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_each_row(*workspace, rows, width, [&](i64 row) {
            const T* from = (const T*)x + row * x_stride;
            vec squares = {};
            for (i64 i = 0; i < width; i += LANES) {
                vec values = load(from + i, width - i);
                squares += values * values;
            }
            float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(epsilon));
            for (i64 i = 0; i < width; i += LANES) {
                vec values = load(from + i, width - i) * scale;
                values *= load((const T*)weight + i, width - i) + float(shift);
                if (gate) values *= silu(load((const T*)gate + row * width + i, width - i));
                store((T*)out + row * width + i, values, width - i);
            }
        });
    });
}

// How RoPE pairs a head's values. This is mirrored in library.py.
struct Rotation {
    i64 pairs;             // Values after the first 2 * pairs are copied as they are.
    i64 reads_neighbours;  // Pair i is the values 2i and 2i + 1, and otherwise i and pairs + i.
    i64 writes_neighbours;
    i64 second_angle;      // A pair's second value takes the angle that is so much further on.
    i64 angle_stride;      // It leads from one token's cosines and sines to the next one's.
};

// Applies RoPE to `x`, which is [heads][tokens][dim] with any strides. `out` is
// [tokens][heads][dim].
EXPORT void outsize_rotate(const Workspace* workspace, i64 dtype, const Rotation* rotation,
                           const char* x, i64 head_stride, i64 token_stride, const char* cos,
                           const char* sin, char* out, i64 heads, i64 tokens, i64 dim) {
    i64 pairs = rotation->pairs;
    with_type(dtype, [&](auto type) {
        using T = decltype(type);
        for_each_row(*workspace, tokens * heads, dim, [&](i64 row) {
            i64 token = row / heads;
            const T* from = (const T*)x + token * token_stride + row % heads * head_stride;
            const T* cosines = (const T*)cos + token * rotation->angle_stride;
            const T* sines = (const T*)sin + token * rotation->angle_stride;
            T* to = (T*)out + row * dim;
            for (i64 i = 0; i < pairs; i += LANES) {
                i64 left = pairs - i;
                i64 j = i + rotation->second_angle;
                vec first, second;
                if (rotation->reads_neighbours) {
                    load_pairs(from + 2 * i, left, first, second);
                } else {
                    first = load(from + i, left);
                    second = load(from + pairs + i, left);
                }
                vec new_first = first * load(cosines + i, left) - second * load(sines + i, left);
                vec new_second = second * load(cosines + j, left) + first * load(sines + j, left);
                if (rotation->writes_neighbours) {
                    store(to + 2 * i, interleave<0>(new_first, new_second), 2 * left);
                    store(to + 2 * i + LANES, interleave<LANES / 2>(new_first, new_second),
                          2 * left - LANES);
                } else {
                    store(to + i, new_first, left);
                    store(to + pairs + i, new_second, left);
                }
            }
            std::copy(from + 2 * pairs, from + dim, to + 2 * pairs);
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
                vec gates = silu(load(target, width - i));
                store(target, gates * load((const T*)up + row * width + i, width - i), width - i);
            }
        });
    });
}

// Copies each head's row of each token to that token's slot in `pool`. Strides count bytes.
EXPORT void outsize_write_slots(const char* rows, i64 head_stride, i64 token_stride, char* pool,
                                i64 pool_head_stride, i64 slot_stride, const i64* slots, i64 heads,
                                i64 tokens, i64 row_bytes) {
    for (i64 head = 0; head < heads; head++) {
        for (i64 token = 0; token < tokens; token++) {
            std::memcpy(pool + head * pool_head_stride + slots[token] * slot_stride,
                        rows + head * head_stride + token * token_stride, row_bytes);
        }
    }
}
