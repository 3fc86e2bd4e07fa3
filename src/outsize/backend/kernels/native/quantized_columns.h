// Multiplies by GPTQ's and AWQ's weights, which are stored as [inputs][outputs].
//
// The outputs lie across the vector lanes, and the tokens are broadcast, so one kernel serves any
// number of tokens. A task takes a stripe of the outputs through all the inputs, a block at a time.
// The outputs must be a multiple of 16, and the inputs and each group's inputs a multiple of 32.
//
// A line has one word for each output, with the levels of neighbouring inputs from its low bits up.
// That is how GPTQ stores them. In AWQ a word has eight outputs, so it is transposed into lines.
#pragma once
#include "quantized_few.h"
#include "quantized_groups.h"

namespace {

constexpr i64 MAX_STRIPE_OUTPUTS = 2048;
constexpr i64 MAX_STRIPE_SUMS = 16384;
constexpr i64 MAX_STRIPE_TOKENS = 128;
// With act-order, a stripe keeps all its groups' scales. MAX_SCATTERED_GROUPS in library.py
// follows from this.
constexpr i64 MAX_STRIPE_SCALES = 65536;
constexpr i64 SCALES_IN_L1 = 4096;  // A stripe keeps no more than this if it can.
constexpr i64 STRIPE_PREFETCH_WEIGHTS = 16384;

// Returns which of a word's fields has its i-th output in AWQ.
constexpr int awq_field(int i) { return i / 2 + i % 2 * 4; }

// AWQ's outputs stay in the order that is cheapest to transpose to. This returns where a stripe has
// the four outputs that are the low or the high nibbles of one of its words.
constexpr i64 awq_position(uint64_t word, int nibble) {
    return word / LANES * STRIPE_MULTIPLE + (word % 4 * 2 + nibble) * LANES + word % LANES / 4 * 4;
}

// Stores the numbers for a word's low nibbles, and then those for its high ones.
INLINE void store_awq_word(float* stripe, uint64_t word, vec8 numbers) {
    std::memcpy(stripe + awq_position(word, 0), &numbers, 16);
    std::memcpy(stripe + awq_position(word, 1), (char*)&numbers + 16, 16);
}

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
    i64 outputs;
    i64 width;      // In AWQ, this is rounded up from `outputs` to STRIPE_MULTIPLE.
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
    const char* zero_words = groups.zeros + group * groups.zero_stride_bytes + first * Bits / 8;
    float* held_scales = stripe.scales + slot * stripe.width;
    float* held_zeros = stripe.zeros + slot * stripe.width;
    if (is_awq) {
        float in_order[MAX_STRIPE_OUTPUTS];
        widen_scales(in_order, scales, groups.scale_dtype, stripe.outputs);
        for (i64 word = 0; word < stripe.outputs / 8; word++) {
            const float* from = in_order + 8 * word;
            vec8 sorted = {from[0], from[4], from[1], from[5], from[2], from[6], from[3], from[7]};
            store_awq_word(held_scales, word, sorted);
            uvec8 zeros = uvec8{} + read_u32((const u8*)zero_words + 4 * word);
            zeros = zeros >> uvec8{0, 8, 16, 24, 4, 12, 20, 28} & 15;
            store_awq_word(held_zeros, word, to_floats(zeros));
        }
    } else {
        widen_scales(held_scales, scales, groups.scale_dtype, stripe.outputs);
        uint32_t addend = groups.zero_addend;
        for (i64 output = 0; output < stripe.outputs; output += 8) {
            const u8* words = (const u8*)zero_words + output * Bits / 8;
            uint32_t stored[2] = {read_u32(words) + addend, read_u32(words + Bits - 4) + addend};
            vec8 zeros = to_floats(Bits == 4 ? bit_fields<4>(stored[0]) : widen_u8x8((u8*)stored));
            std::memcpy(held_zeros + output, &zeros, sizeof zeros);
        }
    }
    if (groups.index) return;
    // The next group's are too far away for the hardware to prefetch.
    for (i64 i = 0; i < stripe.width * scale_bytes; i += CACHE_LINE_BYTES) {
        prefetch(scales + groups.scale_stride_bytes + i);
        prefetch(zero_words + groups.zero_stride_bytes + i / 4);
    }
}

// Turns a vector of AWQ's words from each of eight inputs into a line of STRIPE_MULTIPLE words,
// whose outputs lie as awq_position says.
INLINE void transpose_awq(const char* from, i64 stride_bytes, i64 ahead_bytes, float* line) {
    constexpr uint32_t LOW = 0x0f0f0f0f;
    // A byte had two outputs of one input. It gets two inputs of one output.
    uvec pairs[2][4];
    UNROLL for (int pair = 0; pair < 4; pair++, from += 2 * stride_bytes) {
        prefetch(from + ahead_bytes);
        prefetch(from + stride_bytes + ahead_bytes);
        uvec first = read_unaligned<uvec>(from);
        uvec second = read_unaligned<uvec>(from + stride_bytes);
        pairs[0][pair] = (first & LOW) | (second << 4 & ~LOW);
        pairs[1][pair] = (first >> 4 & LOW) | (second & ~LOW);
    }
    // Two rounds of zipping bring an output's four bytes together.
    UNROLL for (int nibble = 0; nibble < 2; nibble++) {
        UNROLL for (int word = 0; word < 4; word++) {
            uvec even = zip_bytes(pairs[nibble][0], pairs[nibble][2], word / 2);
            uvec odd = zip_bytes(pairs[nibble][1], pairs[nibble][3], word / 2);
            store(line + awq_position(word, nibble), (vec)zip_bytes(even, odd, word % 2));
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
FLATTEN void add_block(Lines lines, const int32_t*, const TokenBytes* x, i64 tokens,
                       Stripe stripe) {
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

// Adds one block of AWQ. Transposing and multiplying take short turns, to keep memory busy.
template <class TokenBlock>
void add_awq_block(const char* from, i64 stride_bytes, i64 ahead_bytes, const TokenBlock* x,
                   i64 tokens, const Stripe& stripe) {
    for (i64 output = 0; output < stripe.outputs; output += STRIPE_MULTIPLE) {
        const char* stored = from + output / 2;
        i64 stride = stride_bytes;
        uvec padded[BLOCK];
        if (__builtin_expect(output + STRIPE_MULTIPLE > stripe.outputs, 0)) {
            for (int input = 0; input < BLOCK; input++) {
                padded[input] = uvec{};
                std::memcpy(padded + input, stored + input * stride, (stripe.outputs - output) / 2);
            }
            stored = (const char*)padded;
            stride = sizeof(uvec);
        }
        alignas(64) float lines[4][STRIPE_MULTIPLE];
        for (int line = 0; line < 4; line++) {
            transpose_awq(stored + 8 * line * stride, stride, ahead_bytes, lines[line]);
        }
        Stripe part = stripe;
        part.width = STRIPE_MULTIPLE;
        part.sums += output * tokens;
        part.scales += output;
        part.zeros += output;
        add_block<4>({(const char*)lines, sizeof lines[0], 0}, nullptr, x, tokens, part);
    }
}

// Adds one block's products with one token, and leaves the zero points to subtract_zeros.
template <int Bits>
FLATTEN void add_scattered_block(Lines lines, const int32_t* slots, const TokenFloats& x,
                                 Stripe stripe) {
    constexpr int PER_WORD = 32 / Bits;
    for (int line = 0; line < Bits; line++) {
        const float* scales[PER_WORD];
        vec inputs[PER_WORD];
        UNROLL for (int i = 0; i < PER_WORD; i++) {
            scales[i] = stripe.scales + slots[line * PER_WORD + i] * stripe.width;
            // All fields but the last are converted where they lie, so these make up for that.
            float unit = i < PER_WORD - 1 ? 1.f / (1 << Bits * i) : 1;
            inputs[i] = splat(x.values[line * PER_WORD + i] * unit);
        }
        for (i64 output = 0; output < stripe.width; output += LANES) {
            uvec words = lines.words(line, output);
            vec totals[2] = {load(stripe.sums + output), {}};
            UNROLL for (int i = 0; i < PER_WORD; i++) {
                uvec field = i < PER_WORD - 1 ? words & ((1 << Bits) - 1) << Bits * i
                                              : words >> Bits * i;
                vec levels = __builtin_convertvector((ivec)field, vec);
                totals[i % 2] += levels * load(scales[i] + output) * inputs[i];
            }
            store(stripe.sums + output, totals[0] + totals[1]);
        }
    }
}

// Subtracts each scattered group's zero points, times the sum of one token's inputs in that group.
void subtract_zeros(const QuantizedWeight& weight, const TokenFloats* x, const Stripe& stripe) {
    float group_sums[MAX_STRIPE_SCALES / STRIPE_MULTIPLE];
    std::fill_n(group_sums, weight.groups.count, 0.f);
    for (i64 k = 0; k < weight.inputs; k++) {
        group_sums[((const int32_t*)weight.groups.index)[k]] += x[k / BLOCK].values[k % BLOCK];
    }
    for (i64 group = 0; group < weight.groups.count; group++) {
        for (i64 output = 0; output < stripe.width; output += LANES) {
            i64 at = group * stripe.width + output;
            vec offsets = load(stripe.zeros + at) * load(stripe.scales + at);
            store(stripe.sums + output, load(stripe.sums + output) - offsets * group_sums[group]);
        }
    }
}

// Takes a stripe through all the inputs. `x` is [blocks][tokens].
template <int Bits, class TokenBlock>
void sum_stripe(const QuantizedWeight& weight, bool is_awq, const TokenBlock* x, i64 tokens,
                const Stripe& stripe) {
    const Groups& groups = weight.groups;
    std::fill_n(stripe.sums, stripe.width * tokens, 0.f);
    std::fill_n(stripe.scales, stripe.width, 0.f);
    std::fill_n(stripe.zeros, stripe.width, 0.f);
    for (i64 group = 0; groups.index && group < groups.count; group++) {
        read_group<Bits>(groups, is_awq, group, stripe, group);
    }
    constexpr bool IN_FLOATS = std::is_same_v<TokenBlock, TokenFloats>;
    bool is_one_scattered = groups.index && tokens == 1;
    if constexpr (IN_FLOATS) {
        if (is_one_scattered) subtract_zeros(weight, x, stripe);
    }
    i64 blocks_ahead = ceil_div(STRIPE_PREFETCH_WEIGHTS, BLOCK * stripe.width);
    for (i64 k = 0; k < weight.inputs; k += BLOCK, x += tokens) {
        i64 input = groups.first_input + k;
        if (!groups.index && (k == 0 || input % groups.inputs == 0)) {
            read_group<Bits>(groups, is_awq, input / groups.inputs, stripe, 0);
        }
        i64 stride = weight.stride_bytes;
        if (is_awq) {
            const char* from = weight.data + k * stride + stripe.first_output / 2;
            add_awq_block(from, stride, blocks_ahead * BLOCK * stride, x, tokens, stripe);
            continue;
        }
        const char* from = weight.data + k / BLOCK * Bits * stride + 4 * stripe.first_output;
        Lines lines = {from, stride, blocks_ahead * Bits * stride};
        const int32_t* slots = groups.index ? (const int32_t*)groups.index + k : nullptr;
        if constexpr (IN_FLOATS) {
            if (is_one_scattered) {
                add_scattered_block<Bits>(lines, slots, *x, stripe);
                continue;
            }
        }
        add_block<Bits>(lines, slots, x, tokens, stripe);
    }
}

// Returns one token's sums for a vector of outputs, in the outputs' own order.
INLINE vec read_sums(const Stripe& stripe, bool is_awq, i64 tokens, i64 token, i64 output) {
    const float* sums = stripe.sums + token * LANES;
    if (!is_awq) return load(sums + output * tokens);
    vec values = {};
    UNROLL for (int lane = 0; lane < LANES; lane++) {
        int field = awq_field((output + lane) & 7);
        uint64_t position = awq_position((output + lane) >> 3, field % 2) + field / 2;
        values[lane] = sums[position / LANES * LANES * tokens + position % LANES];
    }
    return values;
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
            {MAX_STRIPE_OUTPUTS, MAX_STRIPE_SUMS / tokens, SCALES_IN_L1 / groups_held});
        max_width = std::max<i64>(1, max_width / STRIPE_MULTIPLE) * STRIPE_MULTIPLE;
        i64 even_stripes = round_up(ceil_div(weight.outputs, max_width), workspace.threads);
        i64 width = round_up(ceil_div(weight.outputs, even_stripes), STRIPE_MULTIPLE);
        workspace.run(ceil_div(weight.outputs, width), [&](i64 task, float* scratch) {
            Stripe stripe;
            stripe.first_output = task * width;
            stripe.outputs = std::min(width, weight.outputs - stripe.first_output);
            stripe.width = round_up(stripe.outputs, is_awq ? STRIPE_MULTIPLE : 1);
            stripe.sums = scratch;
            stripe.scales = stripe.sums + width * tokens;
            stripe.zeros = stripe.scales + width * groups_held;
            sum_stripe<Bits>(weight, is_awq, packed, tokens, stripe);
            for (i64 token = 0; token < tokens; token++) {
                for (i64 output = 0; output < stripe.outputs; output += LANES) {
                    vec values = read_sums(stripe, is_awq, tokens, token, output);
                    out.write(first_token + token, stripe.first_output + output, values, LANES);
                }
            }
        });
    }
}

// With act-order, the inputs of a block have different scales, so are not summed as integers.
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
