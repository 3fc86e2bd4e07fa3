// Products with weights in GGUF's block formats, which are unpacked only in registers or in L1.
//
// Tokens of 16 bits are rounded to bytes, with a scale for every 32, and multiplied as integers. Those in float32 are
// multiplied exactly.
#include <numeric>

#include "bytes.h"
#include "product.h"

// Mirrored in library.py. See BlockPacking for `odd_rows` and `head_rows`.
struct Blocks {
    const char *data, *odd_rows;  // with no data, few tokens may read it from `file`
    i64 format, outputs, inputs, stride_bytes, head_rows, file, file_offset;

    // `rows` stands for `data`, and may lie elsewhere.
    INLINE const u8* row(const char* rows, i64 r) const {
        if (odd_rows) return (const u8*)(r % 2 ? odd_rows + (rows - data) : rows) + r / 2 * stride_bytes;
        if (!head_rows) return (const u8*)rows + r * stride_bytes;
        int within = (int)r % (int)head_rows, is_late = 2 * within >= head_rows;
        return (const u8*)rows + (r + within - is_late * (head_rows - 1)) * stride_bytes;
    }
};

namespace {

// A run of weights, or of a token, with its halves in the order that a format's `levels` gives them.
struct alignas(64) Run {
    u8 levels[RUN];
    Scales scales;  // a token's offsets are the sums of its halves

    static constexpr int at(int block, int half) { return (block / QUADS * 2 + half) * 4 * LANES + block % QUADS * 16; }
};

using Unpack = void (*)(const u8* row, i64 k, i64 inputs, i64 ahead_bytes, Run& run);

// The run that starts at input `k`. A short one is copied, and goes on with zeros.
template <class F> INLINE const u8* run_at(const u8* row, i64 k, i64 inputs, u8 (&spare)[F::RUN_BYTES]) {
    const u8* p = row + k / RUN * F::RUN_BYTES;
    if (F::BLOCK == RUN || __builtin_expect(k + RUN <= inputs, 1)) return p;
    std::memset(spare, 0, F::RUN_BYTES);
    return (const u8*)std::memcpy(spare, p, (inputs - k) * F::RUN_BYTES / RUN);
}

template <class F> FLAT void unpack(const u8* row, i64 k, i64 inputs, i64 ahead_bytes, Run& run) {
    u8 spare[F::RUN_BYTES];
    const u8* p = run_at<F>(row, k, inputs, spare);
    UNROLL for (int line = 0; line < F::RUN_BYTES; line += 64) prefetch(row + k / RUN * F::RUN_BYTES + ahead_bytes + line);
    run.scales = F::scales(p);
    UNROLL for (int b = 0; b < 8; b += QUADS)
        UNROLL for (int half = 0; half < 2; half++) store((float*)(run.levels + Run::at(b, half)), (vec)F::levels(p, b, half));
}

INLINE void expand(const Run& run, float* __restrict values) {
    UNROLL for (int n = 0; n < 16; n++) {
        float scale = run.scales.scale[n % 2][n / 2], offset = run.scales.offset[n % 2][n / 2];
        const u8* levels = run.levels + Run::at(n / 2, n % 2);
#pragma omp simd
        for (int i = 0; i < 16; i++) values[16 * n + i] = scale * levels[i] - offset;
    }
}

int multiply_exactly(const Workspace& space, const Blocks& w, const Rows& rows, Unpack unpack, const Input& x, i64 tokens,
                     const Output& out) {
    auto expand_run = [&](const u8* row, i64 k, float* values) {
        Run run;
        unpack(row, k, w.inputs, 512, run), expand(run, values);
    };
    if (tokens <= FEW_TOKENS) {
        widen_tokens(space, x, tokens, w.inputs);
        auto sum = [&](const char* panel, i64 first, i64 count, float* sums) {
            for (i64 r = 0; r < count; r++) {
                const u8* row = w.odd_rows ? w.row(w.data, first + r) : w.row(panel, r);
                for (i64 k = 0; k < w.inputs; k += RUN) expand_run(row, k, sums + FREE_SCRATCH + k);
                dot_all_tokens<1, false>(sums + FREE_SCRATCH, 0, 0, space.shared(), tokens, w.inputs, sums + r);
            }
        };
        return by_panels(space, rows, std::lcm(4, std::max<i64>(1, w.head_rows)), tokens, out, sum);
    }
    auto lay_out = [&](i64 start, i64 count) { pack<false>(space, x, start, count, w.inputs); };
    auto sum = [&](i64 first, i64 count, const float* packed, i64 own, float* panel, float* sums) {
        for (i64 k = 0; k < w.inputs; k += RUN) {
            for (i64 r = 0; r < count; r++) expand_run(w.row(w.data, first + r), k, panel + r * PITCH);
            for (i64 t = 0; t * TILE_TOKENS < own; t++)
                for (i64 r = 0; r < count; r += TILE_ROWS)
                    tile(panel + r * PITCH, PITCH, 1, packed + (t * w.inputs + k) * TILE_TOKENS,
                         std::min<i64>(RUN, w.inputs - k), sums + t * SUMS + r * TILE_TOKENS, k > 0);
        }
    };
    return by_tiles(space, w.outputs, FLOATS, w.inputs * TILE_TOKENS, tokens, out, lay_out, sum), 0;
}

INLINE vec magnitude(vec v) { return (vec)((uvec)v & 0x7fffffff); }
INLINE vec larger(vec a, vec b) { return (vec)((ivec)a > (ivec)b ? (ivec)a : (ivec)b); }  // of magnitudes; a NaN wins
INLINE ivec nearest(vec v) { return (ivec)(v + 0x1.8p23f) - 0x4b400000; }
constexpr float LEAST = 1e-30f;  // of a block's largest magnitude

template <class T> void round_token(const T* x, i64 inputs, Run* runs) {
    using chars = int8_t __attribute__((vector_size(LANES)));
    if (inputs % RUN) runs[inputs / RUN] = {};
    for (i64 k = 0; k < inputs; k += 32) {
        Run& run = runs[k / RUN];
        vec top = splat(LEAST);
        UNROLL for (int i = 0; i < 32; i += LANES) top = larger(top, magnitude(load(x + k + i)));
        UNROLL for (int round = 1; round < LANES; round *= 2) top = larger(zip<0>(top, top), zip<LANES / 2>(top, top));
        UNROLL for (int half = 0, b = k % RUN / 32; half < 2; half++) {
            vec total = {};
            UNROLL for (int i = 0; i < 16; i += LANES) {
                ivec levels = nearest(load(x + k + 16 * half + i) * (127.f / top));
                chars bytes = __builtin_convertvector(levels, chars);
                std::memcpy(run.levels + Run::at(b, half) + i, &bytes, LANES);
                total += __builtin_convertvector(levels, vec);
            }
            run.scales.scale[half][b] = top[0] / 127, run.scales.offset[half][b] = sum(total) * top[0] / 127;
        }
    }
}

// sums[t * MOST_ROWS + r * gap], for tokens that lie `runs` apart.
template <class F, int Count, int Tokens>
INLINE void dot_bytes(const u8* const (&rows)[Count], i64 gap, const Run* x, i64 runs, i64 inputs, float* sums) {
    vec total[Count][Tokens] = {};
    octet offsets[Count][Tokens] = {};
    u8 spare[F::RUN_BYTES];
    for (i64 k = 0; k < inputs; k += RUN, x++)
        UNROLL for (int r = 0; r < Count; r++) {
            UNROLL for (int line = 0; line < F::RUN_BYTES; line += 64) prefetch(rows[r] + k / RUN * F::RUN_BYTES + 2048 + line);
            const u8* p = run_at<F>(rows[r], k, inputs, spare);
            Scales s = F::scales(p);
            UNROLL for (int t = 0; t < Tokens; t++)
                offsets[r][t] += s.offset[0] * x[t * runs].scales.offset[0] + s.offset[1] * x[t * runs].scales.offset[1];
            UNROLL for (int b = 0; b < 8; b += QUADS) {
                uvec levels[2] = {F::levels(p, b, 0), F::levels(p, b, 1)};
                UNROLL for (int t = 0; t < Tokens; t++) {
                    const Run& token = x[t * runs];
                    ByteSum<F::TOP> parts[2];
                    UNROLL for (int half = 0; half < 2; half++)
                        parts[F::HALVES * half].add(half, levels[half], read_unaligned<uvec>(token.levels + Run::at(b, half)));
                    UNROLL for (int half = 0; half <= F::HALVES; half++)
                        total[r][t] += parts[half].result() * spread(s.scale[half] * token.scales.scale[0], b);
                }
            }
        }
    UNROLL for (int r = 0; r < Count; r++)
        UNROLL for (int t = 0; t < Tokens; t++) {
            vec offset = {};
            std::memcpy(&offset, &offsets[r][t], std::min(sizeof(vec), sizeof(octet)));
            sums[t * MOST_ROWS + r * gap] = sum(total[r][t] - offset);
        }
}

template <class F, int Tokens>
FLAT void sum_rows(const Blocks& w, const char* panel, i64 first, i64 count, const Run* x, float* sums) {
    constexpr int STREAMS = std::clamp(LANES / 2 / Tokens, 1, 4);  // far apart, for the prefetcher's sake
    for (i64 r = 0, gap = count / STREAMS; r < count - (STREAMS - 1) * gap; r++) {
        const u8* rows[STREAMS];
        UNROLL for (int n = 0; n < STREAMS; n++)
            rows[n] = w.odd_rows ? w.row(w.data, first + r + n * gap) : w.row(panel, r + n * gap);
        dot_bytes<F, STREAMS, Tokens>(rows, gap, x, ceil_div(w.inputs, RUN), w.inputs, sums + r);
    }
}

template <class F>
int multiply_few(const Workspace& space, const Blocks& w, const Rows& rows, const Input& x, i64 tokens, const Output& out) {
    i64 runs = ceil_div(w.inputs, RUN);
    Run* rounded = (Run*)space.shared();
    space.packed = NONE;
    with_type(x.dtype, [&](auto type) {
        for (i64 t = 0; t < tokens; t++) round_token((const decltype(type)*)x.data + t * x.stride, w.inputs, rounded + t * runs);
    });
    std::fill_n(rounded + tokens * runs, tokens % 4 == 3 ? runs : 0, Run{});  // three go as four
    auto sum = [&](const char* panel, i64 first, i64 count, float* sums) {
        for (i64 t = 0, size; t < tokens; t += size) {
            size = tokens - t >= 3 ? 4 : tokens - t;
            auto way = size == 4 ? sum_rows<F, 4> : size == 2 ? sum_rows<F, 2> : sum_rows<F, 1>;
            way(w, panel, first, count, rounded + t * runs, sums + t * MOST_ROWS);
        }
    };
    return by_panels(space, rows, std::lcm(4, std::max<i64>(1, w.head_rows)), tokens, out, sum);
}

// One block of a tile of tokens, which lie across the lanes.
struct Across {
    uint32_t bytes[8][TILE_TOKENS];
    float scale[TILE_TOKENS], sums[3][TILE_TOKENS];  // of each half, and of both
};

template <class Row> void round_tile(Across* blocks, i64 count, i64 inputs, Row row) {
    for (i64 k = 0; k < inputs; k += 32, blocks++) {
        alignas(64) float values[32][TILE_TOKENS];
        pack_tokens(values[0], count, 32, [&](i64 token) { return row(token) + k; });
        for (int t = 0; t < TILE_TOKENS; t += LANES) {
            vec top = splat(LEAST);
            for (auto& line : values) top = larger(top, magnitude(load(line + t)));
            vec scale = top / 127.f, inverse = 127.f / top;
            ivec sums[2] = {};
            UNROLL for (int step = 0; step < 8; step++) {
                uvec bytes = {};
                UNROLL for (int i = 0; i < 4; i++) {
                    ivec levels = nearest(load(values[4 * step + i] + t) * inverse);
                    bytes |= ((uvec)levels & 255) << 8 * i, sums[step / 4] += levels;
                }
                store((float*)blocks->bytes[step] + t, (vec)bytes);
            }
            store(blocks->scale + t, scale);
            UNROLL for (int n = 0; n < 3; n++)
                store(blocks->sums[n] + t, scale * __builtin_convertvector(n < 2 ? sums[n] : sums[0] + sums[1], vec));
        }
    }
}

// Adds one run of `rows` rows, times the first Vecs vectors of tokens, to c[row][token].
template <int Top, bool Halves, int Vecs>
INLINE void tile_bytes(const Run* runs, i64 rows, const Across* x, int blocks, float* c) {
    constexpr int ROWS = LANES == 16 ? 12 / Vecs : 3, STEPS = Halves ? 4 : 8;
    for (i64 first = 0; first < rows; first += ROWS, runs += ROWS, c += ROWS * TILE_TOKENS) {
        vec total[ROWS][Vecs];
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < Vecs; v++) total[r][v] = load(c + r * TILE_TOKENS + v * LANES);
        for (int b = 0; b < blocks; b++)
            UNROLL for (int half = 0; half <= Halves; half++) {
                ByteSum<Top> parts[ROWS][Vecs];
                const u8* levels = runs->levels + Run::at(b, half);
                UNROLL for (int step = 0; step < STEPS; step++)
                    UNROLL for (int r = 0; r < ROWS; r++) {
                        uvec four = uvec{} + read_unaligned<uint32_t>(levels + r * sizeof(Run) + Run::at(0, step / 4) + step % 4 * 4);
                        UNROLL for (int v = 0; v < Vecs; v++)
                            parts[r][v].add(step, four, read_unaligned<uvec>(x[b].bytes[4 * half + step] + v * LANES));
                    }
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0, t = 0; v < Vecs; v++, t += LANES) {
                        total[r][v] += parts[r][v].result() * (load(x[b].scale + t) * runs[r].scales.scale[half][b]);
                        total[r][v] -= load(x[b].sums[Halves ? half : 2] + t) * runs[r].scales.offset[half][b];
                    }
            }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < Vecs; v++) store(c + r * TILE_TOKENS + v * LANES, total[r][v]);
    }
}

template <int Top, bool Halves>
void multiply_many(const Workspace& space, const Blocks& w, Unpack unpack, const Input& x, i64 tokens, const Output& out) {
    i64 blocks = w.inputs / 32;
    auto lay_out = [&](i64 start, i64 count) {
        with_type(x.dtype, [&](auto type) {
            space.run(ceil_div(count, TILE_TOKENS), [&](i64 t, float*) {
                auto* from = (const decltype(type)*)x.data + (start + t * TILE_TOKENS) * x.stride;
                round_tile((Across*)space.shared() + t * blocks, count - t * TILE_TOKENS, w.inputs,
                           [&](i64 token) { return from + token * x.stride; });
            });
        });
    };
    auto sum = [&](i64 first, i64 rows, const float* packed, i64 own, float* panel, float* sums) {
        Run* runs = (Run*)panel;
        std::fill_n(sums, ceil_div(own, TILE_TOKENS) * SUMS, 0.f);
        // With few tiles of tokens, memory must keep up, so a strip of rows is read to its end while the next is fetched.
        i64 strip = own <= STRIP_TOKENS ? 12 : PANEL_ROWS, ahead_bytes = own <= STRIP_TOKENS ? 12 * w.stride_bytes : 512;
        std::fill_n(runs, strip, Run{});
        for (i64 top = 0; top < rows; top += strip)
            for (i64 k = 0, height = std::min(strip, rows - top); k < w.inputs; k += RUN) {
                for (i64 r = 0; r < height; r++) unpack(w.row(w.data, first + top + r), k, w.inputs, ahead_bytes, runs[r]);
                for (i64 t = 0, count = std::min<i64>(8, blocks - k / 32); t * TILE_TOKENS < own; t++) {
                    auto way = own - t * TILE_TOKENS > LANES ? tile_bytes<Top, Halves, TILE_VECS> : tile_bytes<Top, Halves, 1>;
                    way(runs, height, (const Across*)packed + t * blocks + k / 32, count, sums + t * SUMS + top * TILE_TOKENS);
                }
            }
    };
    by_tiles(space, w.outputs, BYTES, blocks * sizeof(Across) / 4, tokens, out, lay_out, sum);
}

}  // namespace

// As outsize_matmul, for an `x` whose rows are contiguous.
EXPORT i64 outsize_matmul_blocks(const Workspace* space, const Blocks* weight, const char* x, i64 x_dtype, i64 x_stride,
                                 i64, i64 tokens, char* out, i64 out_dtype, i64 out_stride, const char* bias, i64 add,
                                 i64 same_x) {
    const Blocks& w = *weight;
    Input input{x, x_dtype, x_stride, 1};
    Output output{out, out_dtype, out_stride, bias, add != 0};
    if (!same_x) space->packed = NONE;
    int error = 0;
    with_format(w.format, [&](auto format) {
        using F = decltype(format);
        Rows rows{w.data, w.file, w.file_offset, w.outputs, w.stride_bytes, w.inputs * F::RUN_BYTES / RUN};
        if constexpr (HAS_BYTES)
            if (x_dtype != FLOAT32) {
                constexpr int TOP = F::TOP < 16 ? 15 : F::TOP < 32 ? 31 : F::TOP;
                if (tokens <= FEW_TOKENS) error = multiply_few<F>(*space, w, rows, input, tokens, output);
                else multiply_many<TOP, F::HALVES>(*space, w, unpack<F>, input, tokens, output);
                return;
            }
        error = multiply_exactly(*space, w, rows, unpack<F>, input, tokens, output);
    });
    return error;
}
