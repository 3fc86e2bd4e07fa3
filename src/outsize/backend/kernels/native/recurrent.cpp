// The layers that carry a state from token to token: the short convolution, linear attention (the
// gated delta rule and Mamba-2), and Mamba's selective scan.
//
// One call takes any number of tokens of any number of sequences. A task owns some channels or one
// head, and walks the segments in order, so a segment may start from the state that an earlier one
// left. Within a segment the state stays in the thread's own cache.
#include "threads.h"

// StateSegments in base.py describes these.
struct Segment {
    int32_t start;
    int32_t stop;
    int32_t source;  // A negative slot stands for a state of zeros.
    int32_t target;
};

// These three are mirrored in library.py. Strides count the elements from one token to the next.
struct Convolution {
    const Segment* segments;
    const char* x;       // [tokens][channels]
    const char* weight;  // [channels][width]
    const char* bias;    // [channels], or null
    char* states;        // [slots][width - 1][channels]
    char* out;           // [tokens][channels], contiguous
    i64 num_segments;
    i64 dtype;
    i64 channels;
    i64 width;
    i64 x_stride;
    i64 silu;
};

struct LinearAttention {
    const Segment* segments;
    const char* queries;     // [tokens][key_heads][key_dim]
    const char* keys;        // [tokens][key_heads][key_dim]
    const char* values;      // [tokens][heads][value_dim]
    const float* log_decay;  // [tokens][heads][decay_dim], contiguous
    const float* beta;       // [tokens][heads], contiguous
    float* states;           // [slots][heads][key_dim][value_dim]
    char* out;               // [tokens][heads][value_dim], contiguous
    i64 num_segments;
    i64 dtype;
    i64 heads;
    i64 key_heads;
    i64 key_dim;
    i64 value_dim;
    i64 decay_dim;  // 1, or key_dim
    i64 query_stride;
    i64 key_stride;
    i64 value_stride;
    i64 is_delta_rule;
    i64 normalizes;
    double scale;
};

// All of these are contiguous.
struct SelectiveScan {
    const Segment* segments;
    const float* x;     // [tokens][channels]
    const float* step;  // [tokens][channels]
    const float* a;     // [state_size][channels]
    const float* b;     // [tokens][state_size]
    const float* c;     // [tokens][state_size]
    float* states;      // [slots][state_size][channels]
    float* out;         // [tokens][channels]
    i64 num_segments;
    i64 channels;
    i64 state_size;
};

namespace {

constexpr i64 TASK_CHANNELS = 512;

// Convolves `count` channels, from `first` on.
template <class T> void convolve(const Convolution& args, i64 first, i64 count, float* scratch) {
    i64 width = args.width;
    float* bias = scratch;
    float* weights = bias + TASK_CHANNELS;           // [width][TASK_CHANNELS]
    float* inputs = weights + width * TASK_CHANNELS;  // The same, as a ring of the latest inputs.
    widen(inputs, (const T*)args.weight + first * width, count * width);
    std::fill(bias, inputs, 0.f);
    for (i64 channel = 0; channel < count; channel++) {
        for (i64 tap = 0; tap < width; tap++) {
            weights[tap * TASK_CHANNELS + channel] = inputs[channel * width + tap];
        }
    }
    if (args.bias) widen(bias, (const T*)args.bias + first, count);

    auto state_row = [&](i64 slot, i64 row) {
        return (T*)args.states + (slot * (width - 1) + row) * args.channels + first;
    };
    auto input = [&](i64 index) { return inputs + index % width * TASK_CHANNELS; };
    for (i64 n = 0; n < args.num_segments; n++) {
        auto [start, stop, source, target] = args.segments[n];
        for (i64 row = 0; row < width - 1; row++) {
            if (source < 0) {
                std::fill_n(input(start + row), TASK_CHANNELS, 0.f);
            } else {
                widen(input(start + row), state_row(source, row), count);
            }
        }
        for (i64 token = start; token < stop; token++) {
            const T* x = (const T*)args.x + token * args.x_stride + first;
            widen(input(token + width - 1), x, count);
            const float* oldest = input(token);
            for (i64 i = 0; i < count; i += LANES) {
                vec sum = load(bias + i);
                const float* row = oldest;
                for (i64 tap = 0; tap < width; tap++) {
                    sum += load(weights + tap * TASK_CHANNELS + i) * load(row + i);
                    row += TASK_CHANNELS;
                    if (row == inputs + width * TASK_CHANNELS) row = inputs;
                }
                if (args.silu) sum /= 1.f + exp(-max(sum, splat(-88.f)));
                store((T*)args.out + token * args.channels + first + i, sum, count - i);
            }
        }
        for (i64 row = 0; row < width - 1; row++) {
            for (i64 i = 0; i < count; i += LANES) {
                store(state_row(target, row) + i, load(input(stop + row) + i), count - i);
            }
        }
    }
}

// A head's state is updated a strip of columns at a time, for a block of tokens at a time.
constexpr int STRIP_VECS = 4;
constexpr i64 STRIP = STRIP_VECS * LANES;
constexpr i64 BLOCK_TOKENS = 16;
constexpr i64 MAX_KEY_DIM = 256;  // This is mirrored in library.py.
constexpr float NORM_EPSILON = 1e-6f;

// One token's inputs for one head, as floats.
struct HeadInputs {
    float query[MAX_KEY_DIM];
    float key[MAX_KEY_DIM];
    float decay[MAX_KEY_DIM];
    float decayed_key[MAX_KEY_DIM];
};

// Widens a query or a key, gives it length 1 if `normalizes`, and multiplies it by `scale`.
template <class T>
INLINE void prepare_vector(float* to, const T* from, i64 dim, bool normalizes, float scale) {
    widen(to, from, dim);
    if (normalizes) {
        vec squares = {};
        for (i64 i = 0; i < dim; i += LANES) {
            squares += load(to + i) * load(to + i);
        }
        scale /= std::sqrt(sum_lanes(squares) + NORM_EPSILON);
    }
    for (i64 i = 0; i < dim; i += LANES) {
        store(to + i, load(to + i) * scale);
    }
}

template <class T>
INLINE void prepare_token(const LinearAttention& args, i64 token, i64 head, HeadInputs& inputs) {
    i64 dim = args.key_dim;
    i64 key_offset = head / (args.heads / args.key_heads) * dim;
    const T* query = (const T*)args.queries + token * args.query_stride + key_offset;
    const T* key = (const T*)args.keys + token * args.key_stride + key_offset;
    prepare_vector(inputs.query, query, dim, args.normalizes, args.scale);
    prepare_vector(inputs.key, key, dim, args.normalizes, 1);
    const float* log_decay = args.log_decay + (token * args.heads + head) * args.decay_dim;
    vec head_decay = exp(splat(*log_decay));
    for (i64 i = 0; i < dim; i += LANES) {
        vec decay = args.decay_dim == 1 ? head_decay : exp(load(log_decay + i, dim - i));
        store(inputs.decay + i, decay);
        store(inputs.decayed_key + i, decay * load(inputs.key + i));
    }
}

// A strip of a state, with `stride` floats from one row to the next.
struct Strip {
    float* data;
    i64 stride;
};

// Takes one token through `count` columns of a head's state, from `column` on.
template <class T>
INLINE void advance_strip(const LinearAttention& args, const HeadInputs& inputs, i64 token,
                          i64 head, i64 column, i64 count, Strip from, Strip to) {
    // The delta rule writes only what the state does not already recall for this key.
    vec recalled[STRIP_VECS] = {};
    if (args.is_delta_rule) {
        for (i64 row = 0; row < args.key_dim; row++) {
            UNROLL for (int v = 0; v < STRIP_VECS; v++) {
                vec state = load(from.data + row * from.stride + v * LANES, count - v * LANES);
                recalled[v] += inputs.decayed_key[row] * state;
            }
        }
    }
    const T* value = (const T*)args.values + token * args.value_stride + head * args.value_dim;
    vec written[STRIP_VECS];
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
        vec values = load(value + column + v * LANES, count - v * LANES);
        written[v] = (values - recalled[v]) * args.beta[token * args.heads + head];
    }

    vec outputs[STRIP_VECS] = {};
    for (i64 row = 0; row < args.key_dim; row++) {
        vec decay = splat(inputs.decay[row]);
        vec key = splat(inputs.key[row]);
        vec query = splat(inputs.query[row]);
        UNROLL for (int v = 0; v < STRIP_VECS; v++) {
            vec state = load(from.data + row * from.stride + v * LANES, count - v * LANES);
            state = state * decay + key * written[v];
            store(to.data + row * to.stride + v * LANES, state, count - v * LANES);
            outputs[v] += query * state;
        }
    }
    T* out = (T*)args.out + (token * args.heads + head) * args.value_dim + column;
    UNROLL for (int v = 0; v < STRIP_VECS; v++) {
        store(out + v * LANES, outputs[v], count - v * LANES);
    }
}

// Runs one segment through one head. The first token reads the source slot and the last writes the
// target, so a lone token makes one trip over the state. Those between use a copy in `scratch`.
template <class T>
void attend_segment(const LinearAttention& args, Segment segment, i64 head, float* scratch) {
    auto* inputs = (HeadInputs*)scratch;
    float* zeros = (float*)(inputs + BLOCK_TOKENS);
    float* strips = zeros + STRIP;  // [strips][key_dim][STRIP]
    std::fill_n(zeros, STRIP, 0.f);
    i64 head_floats = args.key_dim * args.value_dim;
    auto state_of = [&](i64 slot) { return args.states + (slot * args.heads + head) * head_floats; };
    if (segment.source >= 0) {  // Strips jump through memory, which the hardware would not follow.
        for (i64 i = 0; i < head_floats; i += CACHE_LINE_BYTES / sizeof(float)) {
            prefetch(state_of(segment.source) + i);
        }
    }

    for (i64 start = segment.start; start < segment.stop; start += BLOCK_TOKENS) {
        i64 stop = std::min<i64>(start + BLOCK_TOKENS, segment.stop);
        for (i64 token = start; token < stop; token++) {
            prepare_token<T>(args, token, head, inputs[token - start]);
        }
        for (i64 column = 0; column < args.value_dim; column += STRIP) {
            Strip between{strips + column * args.key_dim, STRIP};
            Strip target{state_of(segment.target) + column, args.value_dim};
            Strip source{zeros, 0};
            if (segment.source >= 0) source = {state_of(segment.source) + column, args.value_dim};
            i64 count = args.value_dim - column;
            for (i64 token = start; token < stop; token++) {
                Strip from = token == segment.start ? source : between;
                Strip to = token == segment.stop - 1 ? target : between;
                const HeadInputs& own = inputs[token - start];
                if (count >= STRIP) {  // A constant count lets the compiler drop every check.
                    advance_strip<T>(args, own, token, head, column, STRIP, from, to);
                } else {
                    advance_strip<T>(args, own, token, head, column, count, from, to);
                }
            }
        }
    }
}

// Scans `count` channels, from `first` on.
void scan(const SelectiveScan& args, i64 first, i64 count) {
    i64 slot_floats = args.state_size * args.channels;
    for (i64 n = 0; n < args.num_segments; n++) {
        auto [start, stop, source, target] = args.segments[n];
        for (i64 token = start; token < stop; token++, source = target) {
            for (i64 channel = first; channel < first + count; channel += LANES) {
                i64 left = first + count - channel;
                i64 own = token * args.channels + channel;
                vec step = load(args.step + own, left);
                vec input = step * load(args.x + own, left);
                vec output = {};
                for (i64 row = 0; row < args.state_size; row++) {
                    i64 cell = row * args.channels + channel;
                    vec state = args.b[token * args.state_size + row] * input;
                    if (source >= 0) {
                        vec decay = exp(step * load(args.a + cell, left));
                        state += decay * load(args.states + source * slot_floats + cell, left);
                    }
                    store(args.states + target * slot_floats + cell, state, left);
                    output += args.c[token * args.state_size + row] * state;
                }
                store(args.out + own, output, left);
            }
        }
    }
}

// Calls task(first, count, scratch) for each run of channels.
template <class Task> void for_channels(const Workspace& workspace, i64 channels, Task task) {
    workspace.run(ceil_div(channels, TASK_CHANNELS), [&](i64 index, float* scratch) {
        i64 first = index * TASK_CHANNELS;
        task(first, std::min(TASK_CHANNELS, channels - first), scratch);
    });
}

}  // namespace

EXPORT void outsize_causal_conv(const Workspace* workspace, const Convolution* args) {
    with_type(args->dtype, [&](auto type) {
        for_channels(*workspace, args->channels, [&](i64 first, i64 count, float* scratch) {
            convolve<decltype(type)>(*args, first, count, scratch);
        });
    });
}

EXPORT void outsize_linear_attention(const Workspace* workspace, const LinearAttention* args) {
    with_type(args->dtype, [&](auto type) {
        workspace->run(args->heads, [&](i64 head, float* scratch) {
            for (i64 n = 0; n < args->num_segments; n++) {
                attend_segment<decltype(type)>(*args, args->segments[n], head, scratch);
            }
        });
    });
}

EXPORT void outsize_selective_scan(const Workspace* workspace, const SelectiveScan* args) {
    for_channels(*workspace, args->channels,
                 [&](i64 first, i64 count, float*) { scan(*args, first, count); });
}
