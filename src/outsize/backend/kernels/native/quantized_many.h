// Multiplies many tokens by a quantized weight, in integers. Each run is unpacked into L1, and the
// tokens lie across the vector lanes.
#pragma once
#include "bytes.h"
#include "quantized.h"

namespace {

constexpr int STEPS_PER_BLOCK = BLOCK / 4;  // A step is the four bytes that one lane holds.
constexpr int BOTH_HALVES = 2;
constexpr i64 STRIP_ROWS = 12;

// One block of inputs of a tile of tokens, rounded to bytes.
struct TileBlock {
    uint32_t bytes[STEPS_PER_BLOCK][TILE_TOKENS];
    float scale[TILE_TOKENS];
    float sums[3][TILE_TOKENS];  // These are of the first half, the second, and BOTH_HALVES.
};

// Rounds a tile of tokens to bytes. token_at(token) gives a token's inputs.
template <class TokenAt>
void quantize_tile(TileBlock* blocks, i64 tokens, i64 inputs, TokenAt token_at) {
    for (i64 k = 0; k < inputs; k += BLOCK, blocks++) {
        alignas(64) float values[BLOCK][TILE_TOKENS];
        pack_tile(values[0], tokens, BLOCK, [&](i64 token) { return token_at(token) + k; });
        for (int token = 0; token < TILE_TOKENS; token += LANES) {
            vec largest = splat(MIN_MAGNITUDE);
            for (auto& line : values) {
                largest = max_magnitude(largest, magnitude(load(line + token)));
            }
            vec scale = largest / 127.f;
            vec inverse_scale = 127.f / largest;
            ivec half_sums[2] = {};
            UNROLL for (int step = 0; step < STEPS_PER_BLOCK; step++) {
                uvec bytes = {};
                UNROLL for (int i = 0; i < 4; i++) {
                    ivec levels = round_to_int(load(values[4 * step + i] + token) * inverse_scale);
                    bytes |= ((uvec)levels & 255) << 8 * i;
                    half_sums[step / 4] += levels;
                }
                store((float*)blocks->bytes[step] + token, (vec)bytes);
            }
            store(blocks->scale + token, scale);
            UNROLL for (int part = 0; part < 3; part++) {
                ivec sum = part < BOTH_HALVES ? half_sums[part] : half_sums[0] + half_sums[1];
                store(blocks->sums[part] + token, scale * __builtin_convertvector(sum, vec));
            }
        }
    }
}

// Multiplies one run of each of `num_rows` rows by the first Vecs vectors of a tile's tokens, and
// adds the result to sums[row][token].
template <int MaxLevel, bool HasHalfScales, int Vecs>
void multiply_byte_tile(const Run* runs, i64 num_rows, const TileBlock* x, int num_blocks,
                        float* sums) {
    constexpr int ROWS = LANES == 16 ? 12 / Vecs : 3;  // The registers hold so many rows' sums.
    constexpr int SCALES_PER_BLOCK = HasHalfScales ? 2 : 1;
    constexpr int STEPS_PER_SCALE = STEPS_PER_BLOCK / SCALES_PER_BLOCK;
    for (i64 first = 0; first < num_rows; first += ROWS, runs += ROWS, sums += ROWS * TILE_TOKENS) {
        vec totals[ROWS][Vecs];
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (int v = 0; v < Vecs; v++) {
                totals[row][v] = load(sums + row * TILE_TOKENS + v * LANES);
            }
        }
        for (int block = 0; block < num_blocks; block++) {
            UNROLL for (int half = 0; half < SCALES_PER_BLOCK; half++) {
                ByteDot<MaxLevel> dots[ROWS][Vecs];
                const u8* levels = runs->levels + Run::index(block, half);
                UNROLL for (int step = 0; step < STEPS_PER_SCALE; step++) {
                    UNROLL for (int row = 0; row < ROWS; row++) {
                        const u8* from = levels + row * sizeof(Run) + Run::index(0, step / 4);
                        uvec four_levels = uvec{} + read_unaligned<uint32_t>(from + step % 4 * 4);
                        UNROLL for (int v = 0; v < Vecs; v++) {
                            const uint32_t* bytes = x[block].bytes[4 * half + step] + v * LANES;
                            dots[row][v].add(step, four_levels, read_unaligned<uvec>(bytes));
                        }
                    }
                }
                const float* token_sums = x[block].sums[HasHalfScales ? half : BOTH_HALVES];
                UNROLL for (int row = 0; row < ROWS; row++) {
                    const Scales& scales = runs[row].scales;
                    UNROLL for (int v = 0; v < Vecs; v++) {
                        vec dot = dots[row][v].result();
                        vec scale = load(x[block].scale + v * LANES) * scales.scale[half][block];
                        totals[row][v] += dot * scale;
                        totals[row][v] -= load(token_sums + v * LANES) * scales.offset[half][block];
                    }
                }
            }
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
            UNROLL for (int v = 0; v < Vecs; v++) {
                store(sums + row * TILE_TOKENS + v * LANES, totals[row][v]);
            }
        }
    }
}

// Rounds a format's largest level up, so that similar formats share one compiled kernel.
constexpr int level_bound(int max_level) {
    int bound = 15;
    while (bound < max_level) bound = 2 * bound + 1;
    return bound;
}

// One format's kernels for many tokens.
struct ManyKernels {
    using Multiply = void (*)(const Run*, i64, const TileBlock*, int, float*);
    Multiply whole_tile;
    Multiply first_vector;
    UnpackRun unpack;

    template <class Format> static ManyKernels of() {
        constexpr int BOUND = level_bound(Format::MAX_LEVEL);
        return {multiply_byte_tile<BOUND, Format::HAS_HALF_SCALES, TILE_VECS>,
                multiply_byte_tile<BOUND, Format::HAS_HALF_SCALES, 1>, unpack_run<Format>};
    }
};

void multiply_many_in_bytes(const Workspace& workspace, const QuantizedWeight& weight,
                            const ManyKernels& kernels, const Input& x, i64 tokens,
                            const Output& out) {
    i64 num_blocks = weight.inputs / BLOCK;
    auto pack = [&](i64 first_token, i64 block_tokens) {
        with_type(x.dtype, [&](auto type) {
            using T = decltype(type);
            workspace.run(ceil_div(block_tokens, TILE_TOKENS), [&](i64 tile, float*) {
                i64 tile_start = tile * TILE_TOKENS;
                const T* from = (const T*)x.data + (first_token + tile_start) * x.token_stride;
                TileBlock* to = (TileBlock*)workspace.shared() + tile * num_blocks;
                quantize_tile(to, block_tokens - tile_start, weight.inputs,
                              [&](i64 token) { return from + token * x.token_stride; });
            });
        });
    };

    auto sum_panel = [&](i64 first_row, i64 rows, const float* tiles, i64 task_tokens,
                         float* scratch, float* sums) {
        Run* runs = (Run*)scratch;
        std::fill_n(sums, ceil_div(task_tokens, TILE_TOKENS) * SUMS_PER_TILE, 0.f);
        // With few tiles of tokens, memory must keep up. So a strip of rows is read to its end
        // while the next is prefetched. With many, the whole panel is one strip.
        bool use_strips = task_tokens <= MAX_STRIP_TOKENS;
        i64 max_strip_rows = use_strips ? STRIP_ROWS : TILED_PANEL_ROWS;
        i64 ahead_bytes = use_strips ? STRIP_ROWS * weight.stride_bytes : UNPACK_PREFETCH_BYTES;
        std::fill_n(runs, max_strip_rows, Run{});
        for (i64 strip_start = 0; strip_start < rows; strip_start += max_strip_rows) {
            i64 strip_rows = std::min(max_strip_rows, rows - strip_start);
            for (i64 k = 0; k < weight.inputs; k += RUN) {
                for (i64 row = 0; row < strip_rows; row++) {
                    i64 output = first_row + strip_start + row;
                    const u8* stored = weight.row_at(weight.data, output);
                    kernels.unpack(weight, output, stored, k, ahead_bytes, runs[row]);
                }
                i64 run_blocks = std::min<i64>(BLOCKS_PER_RUN, num_blocks - k / BLOCK);
                for (i64 tile = 0; tile * TILE_TOKENS < task_tokens; tile++) {
                    bool is_whole = task_tokens - tile * TILE_TOKENS > LANES;
                    auto multiply = is_whole ? kernels.whole_tile : kernels.first_vector;
                    auto* blocks = (const TileBlock*)tiles + tile * num_blocks + k / BLOCK;
                    float* to = sums + tile * SUMS_PER_TILE + strip_start * TILE_TOKENS;
                    multiply(runs, strip_rows, blocks, run_blocks, to);
                }
            }
        }
    };

    i64 tile_floats = num_blocks * sizeof(TileBlock) / sizeof(float);
    for_each_tiled_panel(workspace, weight.outputs, BYTE_TILES, tile_floats, tokens, out, pack,
                         sum_panel);
}

}  // namespace
