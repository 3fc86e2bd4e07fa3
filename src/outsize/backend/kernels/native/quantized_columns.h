// Multiplies by GPTQ's and AWQ's weights, which are stored as [inputs][outputs].
//
// The outputs lie across the vector lanes, and the tokens are broadcast, so one kernel serves any
// number of tokens. A task takes a stripe of the outputs through all the inputs, a block at a time.
// The outputs must be a multiple of 16, and the inputs and each group's inputs a multiple of 32.
//
// A line has one word for each output, with the levels of neighbouring inputs from its low bits up.
// That is how GPTQ stores them. In AWQ a word has eight outputs, so it is transposed to lines in L1.
#pragma once
#include "quantized_few.h"
#include "quantized_groups.h"

namespace {

constexpr i64 MAX_STRIPE_OUTPUTS = 1024;
constexpr i64 MAX_STRIPE_SUMS = 16384;
constexpr i64 MAX_STRIPE_TOKENS = 128;
// With act-order, a stripe keeps all its groups' scales. MAX_SCATTERED_GROUPS in library.py
// follows from this.
constexpr i64 MAX_STRIPE_SCALES = 65536;
constexpr i64 STRIPE_PREFETCH_WEIGHTS = 16384;

// Returns which of a word's fields has its i-th output in AWQ.
constexpr int awq_field(int i) { return i / 2 + i % 2 * 4; }

// One block of a token, rounded to bytes. Each word meets one vector of levels.
struct TokenBytes {
    uint32_t words[BLOCK / 4];
    float scale;
    float sum;
};

struct TokenFloats {
    float values[BLOCK];
};

// Writes a token's blocks, `stride` apart. `scratch` must hold the token as runs.
template <int Bits, class T>
void pack_token(const T* x, i64 inputs, TokenBytes* to, i64 stride, float* scratch) {
    Run* runs = (Run*)scratch;
    quantize_token(x, inputs, runs);
    for (i64 k = 0; k < inputs; k += BLOCK, to += stride) {
        const Run& run = runs[k / RUN];
        int block = k % RUN / BLOCK;
        UNROLL for (int half = 0; half < 2; half++) {
            const u8* from = run.levels + Run::index(block, half);
            UNROLL for (int i = 0; i < HALF_BLOCK; i++) {
                // A word's low nibbles are its even inputs, and its high nibbles the odd ones.
                int source = Bits == 4 ? i / 8 * 8 + i % 4 * 2 + i % 8 / 4 : i;
                ((u8*)to->words)[HALF_BLOCK * half + i] = from[source];
            }
        }
        to->scale = run.scales.scale[0][block];
        to->sum = run.scales.offset[0][block] + run.scales.offset[1][block];
    }
}

template <int Bits, class T>
void pack_token(const T* x, i64 inputs, TokenFloats* to, i64 stride, float*) {
    for (i64 k = 0; k < inputs; k += BLOCK, to += stride) {
        widen(to->values, x + k, BLOCK);
    }
}

// A task's part of the weight, and its scratch.
struct Stripe {
    i64 first_output;
    i64 width;
    float* sums;    // [width / LANES][tokens][LANES]
    float* scales;  // [groups held][width]
    float* zeros;   // [groups held][width]
};

// Converts one group's scales and zero points, and holds them at `slot`.
template <int Bits>
void read_group(const Groups& groups, bool is_awq, i64 group, const Stripe& stripe, i64 slot) {
    i64 scale_bytes = groups.scale_dtype == FLOAT32 ? 4 : 2;
    i64 first = groups.first_output + stripe.first_output;
    const char* scales = groups.scales + group * groups.scale_stride_bytes + first * scale_bytes;
    widen_scales(stripe.scales + slot * stripe.width, scales, groups.scale_dtype, stripe.width);

    const char* zero_words = groups.zeros + group * groups.zero_stride_bytes + first * Bits / 8;
    uvec8 shifts = {};
    UNROLL for (int i = 0; i < 8; i++) {
        shifts[i] = 4 * (is_awq ? awq_field(i) : i);
    }
    uint32_t addend = groups.zero_addend;
    for (i64 output = 0; output < stripe.width; output += 8) {
        const u8* words = (const u8*)zero_words + output * Bits / 8;
        uint32_t stored[2] = {read_u32(words) + addend, read_u32(words + Bits - 4) + addend};
        uvec8 zeros = Bits == 4 ? (uvec8{} + stored[0]) >> shifts & 15 : widen_u8x8((u8*)stored);
        vec8 floats = to_floats(zeros);
        std::memcpy(stripe.zeros + slot * stripe.width + output, &floats, sizeof floats);
    }
    if (groups.index) return;
    // The next group's are too far away for the hardware to prefetch.
    for (i64 i = 0; i < stripe.width * scale_bytes; i += CACHE_LINE_BYTES) {
        prefetch(scales + groups.scale_stride_bytes + i);
        prefetch(zero_words + groups.zero_stride_bytes + i / 4);
    }
}

// Turns the AWQ words of eight inputs into one line. It writes a multiple of STRIPE_MULTIPLE words.
void transpose_awq(const char* from, i64 stride_bytes, i64 ahead_bytes, i64 width, float* line) {
    for (i64 output = 0; output < width; output += STRIPE_MULTIPLE) {
        uvec words[8];
        UNROLL for (int input = 0; input < 8; input++) {
            const char* stored = from + input * stride_bytes + output / 2;
            prefetch(stored + ahead_bytes);
            words[input] = (uvec)load((const float*)stored, (width - output) / 8);
        }
        // Each lane's eight words are a square of nibbles. Swapping its corners at three sizes
        // transposes it.
        UNROLL for (int size = 4; size; size /= 2) {
            uint32_t mask = size == 4 ? 0x0000ffff : size == 2 ? 0x00ff00ff : 0x0f0f0f0f;
            UNROLL for (int i = 0; i < 8; i++) {
                if (i & size) continue;
                uvec change = (words[i] >> 4 * size ^ words[i + size]) & mask;
                words[i + size] ^= change;
                words[i] ^= change << 4 * size;
            }
        }
        // Now each vector has every eighth output. Three rounds of interleaving put them in order.
        vec sorted[8];
        UNROLL for (int i = 0; i < 8; i++) {
            sorted[i] = (vec)words[awq_field(i)];
        }
        UNROLL for (int round = 0; round < 3; round++) {
            vec next[8];
            UNROLL for (int i = 0; i < 4; i++) {
                next[2 * i] = interleave<0>(sorted[i], sorted[i + 4]);
                next[2 * i + 1] = interleave<LANES / 2>(sorted[i], sorted[i + 4]);
            }
            std::copy_n(next, 8, sorted);
        }
        UNROLL for (int i = 0; i < 8; i++) {
            store(line + output + i * LANES, sorted[i]);
        }
    }
}

// The Bits lines that hold one block of a stripe.
struct Lines {
    const char* first;
    i64 stride_bytes;
    i64 ahead_bytes;  // What lies so far ahead is prefetched.

    INLINE uvec words(int line, i64 output) const {
        const char* from = first + line * stride_bytes + 4 * output;
        prefetch(from + ahead_bytes);
        return read_unaligned<uvec>(from);
    }
};

// Adds one block's products to the sums, in integers. All its inputs are in the group at slot 0.
template <int Bits>
FLATTEN void add_block(Lines lines, const int32_t*, const TokenBytes* x, i64 tokens, Stripe stripe) {
    float* sums = stripe.sums;
    for (i64 output = 0; output < stripe.width; output += LANES) {
        uvec levels[BLOCK / 4];
        UNROLL for (int line = 0; line < Bits; line++) {
            uvec words = lines.words(line, output);
            if constexpr (Bits == 4) {
                levels[2 * line] = words & 0x0f0f0f0f;
                levels[2 * line + 1] = words >> 4 & 0x0f0f0f0f;
            } else {
                levels[line] = words;
            }
        }
        vec scale = load(stripe.scales + output);
        vec zero = load(stripe.zeros + output);
        for (i64 token = 0; token < tokens; token++, sums += LANES) {
            ByteDot<(1 << Bits) - 1> dot;
            UNROLL for (int step = 0; step < BLOCK / 4; step++) {
                dot.add(step, levels[step], uvec{} + x[token].words[step]);
            }
            store(sums, load(sums) + (dot.result() * x[token].scale - zero * x[token].sum) * scale);
        }
    }
}

// Does the same in floats. `slots` has each input's group, or is null if all are at slot 0.
template <int Bits>
FLATTEN void add_block(Lines lines, const int32_t* slots, const TokenFloats* x, i64 tokens,
                       Stripe stripe) {
    constexpr int PER_WORD = 32 / Bits;
    for (int line = 0; line < Bits; line++) {
        i64 starts[PER_WORD];
        UNROLL for (int i = 0; i < PER_WORD; i++) {
            starts[i] = slots ? slots[line * PER_WORD + i] * stripe.width : 0;
        }
        float* sums = stripe.sums;
        for (i64 output = 0; output < stripe.width; output += LANES) {
            uvec words = lines.words(line, output);
            vec values[PER_WORD];
            UNROLL for (int i = 0; i < PER_WORD; i++) {
                ivec levels = (ivec)(words >> Bits * i & ((1 << Bits) - 1));
                vec zero = load(stripe.zeros + starts[i] + output);
                vec scale = load(stripe.scales + starts[i] + output);
                values[i] = (__builtin_convertvector(levels, vec) - zero) * scale;
            }
            for (i64 token = 0; token < tokens; token++, sums += LANES) {
                vec total = load(sums);
                UNROLL for (int i = 0; i < PER_WORD; i++) {
                    total += values[i] * x[token].values[line * PER_WORD + i];
                }
                store(sums, total);
            }
        }
    }
}

// Takes a stripe through all the inputs. `x` is [blocks][tokens].
template <int Bits, class TokenBlock>
void sum_stripe(const QuantizedWeight& weight, bool is_awq, const TokenBlock* x, i64 tokens,
                const Stripe& stripe, float* transposed) {
    const Groups& groups = weight.groups;
    std::fill_n(stripe.sums, stripe.width * tokens, 0.f);
    for (i64 group = 0; groups.index && group < groups.count; group++) {
        read_group<Bits>(groups, is_awq, group, stripe, group);
    }
    i64 blocks_ahead = ceil_div(STRIPE_PREFETCH_WEIGHTS, BLOCK * stripe.width);
    for (i64 k = 0; k < weight.inputs; k += BLOCK, x += tokens) {
        i64 input = groups.first_input + k;
        if (!groups.index && (k == 0 || input % groups.inputs == 0)) {
            read_group<Bits>(groups, is_awq, input / groups.inputs, stripe, 0);
        }
        i64 stride = weight.stride_bytes;
        Lines lines;
        if (is_awq) {
            for (int line = 0; line < 4; line++) {
                const char* from = weight.data + (k + 8 * line) * stride + stripe.first_output / 2;
                transpose_awq(from, stride, blocks_ahead * BLOCK * stride, stripe.width,
                              transposed + line * MAX_STRIPE_OUTPUTS);
            }
            lines = {(const char*)transposed, 4 * MAX_STRIPE_OUTPUTS, 0};
        } else {
            const char* from = weight.data + k / BLOCK * Bits * stride + 4 * stripe.first_output;
            lines = {from, stride, blocks_ahead * Bits * stride};
        }
        const int32_t* slots = groups.index ? (const int32_t*)groups.index + k : nullptr;
        add_block<Bits>(lines, slots, x, tokens, stripe);
    }
}

template <int Bits, class TokenBlock>
void multiply_stripes(const Workspace& workspace, const QuantizedWeight& weight, bool is_awq,
                      const Input& x, i64 all_tokens, const Output& out) {
    workspace.token_layout = NO_TOKENS;
    TokenBlock* packed = (TokenBlock*)workspace.shared();
    i64 token_bytes = weight.inputs / BLOCK * sizeof(TokenBlock);
    i64 max_tokens = std::min(MAX_STRIPE_TOKENS, workspace.shared_bytes / token_bytes);
    i64 groups_held = weight.groups.index ? weight.groups.count : 1;

    for (i64 first_token = 0; first_token < all_tokens; first_token += max_tokens) {
        i64 tokens = std::min(max_tokens, all_tokens - first_token);
        workspace.run(tokens, [&](i64 token, float* scratch) {
            with_type(x.dtype, [&](auto type) {
                auto* from = (const decltype(type)*)x.data + (first_token + token) * x.token_stride;
                pack_token<Bits>(from, weight.inputs, packed + token, tokens, scratch);
            });
        });

        i64 max_width = std::min(
            {MAX_STRIPE_OUTPUTS, MAX_STRIPE_SUMS / tokens, MAX_STRIPE_SCALES / groups_held});
        max_width = max_width / STRIPE_MULTIPLE * STRIPE_MULTIPLE;
        i64 even_stripes = round_up(ceil_div(weight.outputs, max_width), workspace.threads);
        i64 width = round_up(ceil_div(weight.outputs, even_stripes), STRIPE_MULTIPLE);
        workspace.run(ceil_div(weight.outputs, width), [&](i64 task, float* scratch) {
            float* transposed = scratch;
            Stripe stripe;
            stripe.first_output = task * width;
            stripe.width = std::min(width, weight.outputs - stripe.first_output);
            stripe.sums = transposed + 4 * MAX_STRIPE_OUTPUTS;
            stripe.scales = stripe.sums + width * tokens;
            stripe.zeros = stripe.scales + width * groups_held;
            sum_stripe<Bits>(weight, is_awq, packed, tokens, stripe, transposed);
            for (i64 token = 0; token < tokens; token++) {
                for (i64 output = 0; output < stripe.width; output += LANES) {
                    vec values = load(stripe.sums + output * tokens + token * LANES);
                    out.write(first_token + token, stripe.first_output + output, values, LANES);
                }
            }
        });
    }
}

// With act-order, the inputs of a block have different scales, so they cannot be summed as integers.
template <int Bits>
void multiply_columns(const Workspace& workspace, const QuantizedWeight& weight, bool is_awq,
                      const Input& x, i64 tokens, const Output& out) {
    if constexpr (HAS_BYTE_DOT) {
        if (x.dtype != FLOAT32 && !weight.groups.index) {
            return multiply_stripes<Bits, TokenBytes>(workspace, weight, is_awq, x, tokens, out);
        }
    }
    multiply_stripes<Bits, TokenFloats>(workspace, weight, is_awq, x, tokens, out);
}

}  // namespace
