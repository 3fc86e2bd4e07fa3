// A mixture of experts: its router's choice, and all the arithmetic of the chosen experts.
//
// A choice is one token's pick of one expert, and is numbered token * top_k + rank. The structures
// here are mirrored in native_experts.py.
#include "grouped.h"
#include "pointwise.h"

// Some rows of one of an expert's two projections, such as its gate.
struct ExpertPart {
    const void* weight;  // It is a Weight or a QuantizedWeight, whose addresses are ignored.
    i64 is_quantized;
    i64 is_down;
    i64 first_output;
    i64 first_address;  // This indexes the expert's addresses.
};

enum Nonlinearity : i64 { SWISH, GELU_TANH, SQUARED_RELU };
enum GateLayout : i64 { NO_GATE, GATE_THEN_UP, GATE_BESIDE_UP };

// It computes nonlinearity(min(gate, limit)) * (clamp(up, -limit, limit) + up_shift).
struct Activation {
    i64 nonlinearity;
    i64 gate_layout;
    double alpha;  // SWISH is x * sigmoid(alpha * x).
    double limit;
    double up_shift;
};

struct ExpertLayer {
    const ExpertPart* parts;
    i64 num_parts;
    const char* const* addresses;  // [experts][addresses_per_expert]
    i64 addresses_per_expert;
    const char* up_bias;    // [experts][up_outputs], or null
    const char* down_bias;  // [experts][hidden], or null
    i64 dtype;
    i64 experts;
    i64 hidden;
    i64 intermediate;
    i64 weighs_inputs;  // Llama 4 applies the routing weights to the experts' inputs.
    Activation activation;
};

struct Router {
    const float* bias;  // It counts for the choice, but not for the weights. It may be null.
    i64 experts;
    i64 top_k;
    i64 uses_sigmoid;  // Otherwise the scores are a softmax.
    i64 groups;        // Only the experts of the `top_groups` best groups may be chosen.
    i64 top_groups;
    i64 normalizes;
    double scale;
};

namespace {

INLINE vec apply_nonlinearity(const Activation& activation, vec x) {
    if (activation.nonlinearity == SWISH) return x * sigmoid(float(activation.alpha) * x);
    if (activation.nonlinearity == SQUARED_RELU) return x < 0.f ? vec{} : x * x;
    constexpr float SQRT_8_OVER_PI = 1.5957691216f;
    return x * sigmoid(SQRT_8_OVER_PI * (x + 0.044715f * x * x * x));
}

template <class T> void activate_row(const Activation& activation, const T* from, T* to, i64 width) {
    vec limit = splat(float(activation.limit));
    for (i64 i = 0; i < width; i += LANES) {
        vec gate = {}, up = splat(1.f);
        if (activation.gate_layout == GATE_BESIDE_UP) {
            load_pairs(from + 2 * i, width - i, gate, up);
        } else {
            gate = load(from + i, width - i);
            if (activation.gate_layout == GATE_THEN_UP) up = load(from + width + i, width - i);
        }
        // These comparisons let a NaN through.
        gate = gate > limit ? limit : gate;
        up = up > limit ? limit : up < -limit ? -limit : up;
        vec result = apply_nonlinearity(activation, gate) * (up + float(activation.up_shift));
        store(to + i, result, width - i);
    }
}

// One call's tokens, and what the router made of them.
template <class T> struct RoutedTokens {
    const T* x;
    const i64* choices;  // Experts past the layer's last are other ranks', and are left out.
    std::vector<float> weights;
    i64 tokens;
    i64 top_k;
};

// Returns the choices that fall on experts that are ready, sorted by expert.
template <class T>
std::vector<i64> sort_choices(const ExpertLayer& layer, const RoutedTokens<T>& routed,
                              const bool* is_ready) {
    std::vector<i64> sorted;
    for (i64 choice = 0; choice < routed.tokens * routed.top_k; choice++) {
        i64 expert = routed.choices[choice];
        bool is_own = expert >= 0 && expert < layer.experts;
        if (is_own && (!is_ready || is_ready[expert])) sorted.push_back(choice);
    }
    std::stable_sort(sorted.begin(), sorted.end(),
                     [&](i64 a, i64 b) { return routed.choices[a] < routed.choices[b]; });
    return sorted;
}

// Multiplies each row of `x` by one projection of the expert that `experts` names for that row.
template <class T>
void project(const Workspace& workspace, const ExpertLayer& layer, bool is_down,
             const std::vector<i64>& experts, const T* x, i64 inputs, T* out, i64 outputs) {
    const T* biases = (const T*)(is_down ? layer.down_bias : layer.up_bias);
    std::vector<Problem> problems;
    for (auto first = experts.begin(), last = first; first != experts.end(); first = last) {
        last = std::upper_bound(first, experts.end(), *first);
        i64 row = first - experts.begin();
        for (const ExpertPart* part = layer.parts; part < layer.parts + layer.num_parts; part++) {
            if (bool(part->is_down) != is_down) continue;
            auto addresses = layer.addresses + *first * layer.addresses_per_expert;
            AnyWeight weight{bool(part->is_quantized), {}, {}};
            if (weight.is_quantized) {
                weight.quantized = *(const QuantizedWeight*)part->weight;
                weight.quantized.move_to(addresses[part->first_address]);
            } else {
                weight.plain = *(const Weight*)part->weight;
                weight.plain.data = addresses[part->first_address];
            }
            const T* bias = biases ? biases + *first * outputs + part->first_output : nullptr;
            T* to = out + row * outputs + part->first_output;
            problems.push_back({weight, (const char*)(x + row * inputs), inputs, last - first,
                                (char*)to, outputs, (const char*)bias});
        }
    }
    multiply_group(workspace, problems, layer.dtype);
}

// Takes `rows` sorted choices through their experts, and writes each one's row of `outputs`.
template <class T>
void run_choices(const Workspace& workspace, const ExpertLayer& layer,
                 const RoutedTokens<T>& routed, const i64* choices, i64 rows, T* scratch,
                 T* outputs) {
    i64 hidden = layer.hidden;
    i64 width = layer.intermediate;
    i64 up_width = layer.activation.gate_layout == NO_GATE ? width : 2 * width;
    T* states = scratch;
    T* projected = states + rows * hidden;
    T* activated = projected + rows * up_width;

    std::vector<i64> experts(rows);
    for_each_row(workspace, rows, hidden, [&](i64 row) {
        experts[row] = routed.choices[choices[row]];
        const T* from = routed.x + choices[row] / routed.top_k * hidden;
        float scale = layer.weighs_inputs ? routed.weights[choices[row]] : 1.f;
        for (i64 i = 0; i < hidden; i += LANES) {
            store(states + row * hidden + i, load(from + i, hidden - i) * scale, hidden - i);
        }
    });
    project(workspace, layer, false, experts, states, hidden, projected, up_width);
    for_each_row(workspace, rows, up_width, [&](i64 row) {
        activate_row(layer.activation, projected + row * up_width, activated + row * width, width);
    });
    project(workspace, layer, true, experts, activated, width, states, hidden);
    for_each_row(workspace, rows, hidden, [&](i64 row) {
        std::copy_n(states + row * hidden, hidden, outputs + choices[row] * hidden);
    });
}

// Adds up each token's outputs in the router's order, so the sum is the same whichever came first.
template <class T>
void sum_choices(const Workspace& workspace, const ExpertLayer& layer,
                 const RoutedTokens<T>& routed, const T* outputs, T* out) {
    i64 hidden = layer.hidden;
    for_each_row(workspace, routed.tokens, routed.top_k * hidden, [&](i64 token) {
        for (i64 i = 0; i < hidden; i += LANES) {
            vec total = {};
            for (i64 choice = token * routed.top_k; choice < (token + 1) * routed.top_k; choice++) {
                if (routed.choices[choice] < 0 || routed.choices[choice] >= layer.experts) continue;
                float weight = layer.weighs_inputs ? 1.f : routed.weights[choice];
                total += weight * load(outputs + choice * hidden + i, hidden - i);
            }
            store(out + token * hidden + i, total, hidden - i);
        }
    });
}

// Writes the indices of the `count` largest values, best first. Of equal ones, the first wins.
void find_largest(const float* values, i64 size, i64 count, i64* indices) {
    i64 found = 0;
    for (i64 index = 0; index < size; index++) {
        if (found == count && !(values[index] > values[indices[count - 1]])) continue;
        i64 place = found < count ? found++ : count - 1;
        for (; place > 0 && values[index] > values[indices[place - 1]]; place--) {
            indices[place] = indices[place - 1];
        }
        indices[place] = index;
    }
}

// Turns one token's logits into scores, in place. They are padded to a multiple of LANES.
void score_experts(const Router& router, std::vector<float>& scores) {
    float largest = *std::max_element(scores.begin(), scores.begin() + router.experts);
    for (i64 i = 0; i < router.experts; i += LANES) {
        vec logits = load(&scores[i]);
        store(&scores[i], router.uses_sigmoid ? sigmoid(logits) : exp(logits - largest));
    }
    if (router.uses_sigmoid) return;
    float total = std::accumulate(scores.begin(), scores.begin() + router.experts, 0.f);
    for (float& score : scores) {
        score /= total;
    }
}

// Rules out the experts of all but the best groups. A group counts as much as its two best experts.
void keep_best_groups(const Router& router, std::vector<float>& ranks) {
    i64 size = router.experts / router.groups;
    std::vector<float> group_ranks(router.groups);
    for (i64 group = 0; group < router.groups; group++) {
        i64 best[2];
        find_largest(&ranks[group * size], size, 2, best);
        group_ranks[group] = ranks[group * size + best[0]] + ranks[group * size + best[1]];
    }
    std::vector<i64> order(router.groups);
    find_largest(group_ranks.data(), router.groups, router.groups, order.data());
    for (i64 place = router.top_groups; place < router.groups; place++) {
        std::fill_n(&ranks[order[place] * size], size, -INFINITY);
    }
}

}  // namespace

// Runs the chosen experts for which `is_ready` holds, or all of them if it is null, and writes
// their choices' rows of `outputs`. If `out` is set, it then gets each token's weighted sum.
//
// `scratch` has room for hidden + 3 * intermediate values for each of `scratch_rows` choices.
EXPORT void outsize_experts(const Workspace* workspace, const ExpertLayer* layer, const char* x,
                            const i64* choices, const char* weights, i64 weights_dtype, i64 tokens,
                            i64 top_k, const bool* is_ready, char* scratch, i64 scratch_rows,
                            char* outputs, char* out) {
    with_type(layer->dtype, [&](auto type) {
        using T = decltype(type);
        RoutedTokens<T> routed{(const T*)x, choices, {}, tokens, top_k};
        routed.weights.resize(round_up(tokens * top_k, LANES));
        with_type(weights_dtype, [&](auto weight) {
            widen(routed.weights.data(), (const decltype(weight)*)weights, tokens * top_k);
        });
        std::vector<i64> sorted = sort_choices(*layer, routed, is_ready);
        i64 size = sorted.size();
        for (i64 first = 0, last = 0; first < size; first = last) {
            // An expert's choices stay together, so that it is read once and always rounds alike.
            last = std::min(size, first + scratch_rows);
            i64 edge = last;
            while (edge > first && edge < size &&
                   choices[sorted[edge]] == choices[sorted[edge - 1]]) {
                edge--;
            }
            if (edge > first) last = edge;
            run_choices(*workspace, *layer, routed, &sorted[first], last - first, (T*)scratch,
                        (T*)outputs);
        }
        if (out) sum_choices(*workspace, *layer, routed, (const T*)outputs, (T*)out);
    });
}

// Turns [tokens][experts] logits into [tokens][top_k] choices, and the weights of those.
EXPORT void outsize_route(const Workspace* workspace, const Router* router, const char* logits,
                          i64 dtype, i64 tokens, i64* choices, char* weights, i64 weights_dtype) {
    i64 experts = router->experts;
    i64 top_k = router->top_k;
    for_each_row(*workspace, tokens, experts, [&](i64 token) {
        std::vector<float> scores(round_up(experts, LANES));
        with_type(dtype, [&](auto type) {
            widen(scores.data(), (const decltype(type)*)logits + token * experts, experts);
        });
        // A softmax keeps the logits' order, and they have no ties that rounding made.
        std::vector<float> ranks = scores;
        score_experts(*router, scores);
        if (router->uses_sigmoid || router->bias) ranks = scores;
        for (i64 expert = 0; router->bias && expert < experts; expert++) {
            ranks[expert] += router->bias[expert];
        }
        if (router->top_groups < router->groups) keep_best_groups(*router, ranks);
        i64* chosen = choices + token * top_k;
        find_largest(ranks.data(), experts, top_k, chosen);

        float total = 1e-20f;
        for (i64 rank = 0; rank < top_k; rank++) {
            total += scores[chosen[rank]];
        }
        float scale = float(router->scale) / (router->normalizes ? total : 1.f);
        with_type(weights_dtype, [&](auto type) {
            for (i64 rank = 0; rank < top_k; rank++) {
                auto* to = (decltype(type)*)weights + token * top_k + rank;
                store(to, splat(scores[chosen[rank]] * scale), 1);
            }
        });
    });
}
