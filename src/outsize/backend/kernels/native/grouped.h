// Many matmuls in one call. A thread takes a range of one weight's rows at a time, and multiplies
// it alone, so the threads wait for each other only once, however small the weights are.
#pragma once
#include "quantized.h"

#define MATMUL_PARAMETERS                                                                    \
    const char *x, i64 x_dtype, i64 x_token_stride, i64 x_input_stride, i64 tokens, char *out, \
        i64 out_dtype, i64 out_stride, const char *bias, i64 add, i64 same_x
EXPORT i64 outsize_matmul(const Workspace*, const Weight*, MATMUL_PARAMETERS);
EXPORT i64 outsize_matmul_blocks(const Workspace*, const QuantizedWeight*, MATMUL_PARAMETERS);
#undef MATMUL_PARAMETERS

namespace {

// A task has at least so many weights, since each one lays out its tokens again.
constexpr i64 MIN_TASK_WEIGHTS = 1 << 17;
constexpr i64 TASK_ROW_MULTIPLE = 48;  // It suits the panels of both few and many tokens.

constexpr i64 dtype_bytes(i64 dtype) { return dtype == FLOAT32 ? 4 : 2; }

// A weight of either kind, in RAM.
struct AnyWeight {
    bool is_quantized;
    Weight plain;
    QuantizedWeight quantized;

    i64 outputs() const { return is_quantized ? quantized.outputs : plain.outputs; }
    i64 inputs() const { return is_quantized ? quantized.inputs : plain.inputs; }

    i64 row_multiple() const {
        return std::lcm(TASK_ROW_MULTIPLE, is_quantized ? quantized.panel_row_multiple() : 1);
    }

    // Returns some of the rows. `first` must be a multiple of row_multiple().
    AnyWeight rows(i64 first, i64 count) const {
        AnyWeight part = *this;
        if (!is_quantized) {
            part.plain.data += first * plain.output_stride * dtype_bytes(plain.dtype);
            part.plain.outputs = count;
            return part;
        }
        part.quantized = quantized.rows(first, count);
        return part;
    }
};

// One matmul of a group: out = x @ weight.T + bias. Strides count elements, from token to token.
struct Problem {
    AnyWeight weight;
    const char* x;
    i64 x_stride;
    i64 tokens;
    char* out;
    i64 out_stride;
    const char* bias;  // It may be null.

    // Returns a measure of one row's time. Reading it takes about as long as four tokens do.
    i64 row_cost() const { return weight.inputs() * (tokens + 3); }

    // Returns a bound on the shared memory that the tokens take, or one tile of them.
    i64 token_bytes() const {
        i64 laid_out_tokens = tokens <= FEW_TOKENS ? tokens + 1 : TILE_TOKENS;
        return laid_out_tokens * round_up(weight.inputs(), RUN) * (i64)sizeof(float);
    }

    void multiply_rows(const Workspace& workspace, i64 dtype, i64 first, i64 count) const {
        AnyWeight part = weight.rows(first, count);
        i64 offset = first * dtype_bytes(dtype);
        const char* own_bias = bias ? bias + offset : nullptr;
        if (part.is_quantized) {
            outsize_matmul_blocks(&workspace, &part.quantized, x, dtype, x_stride, 1, tokens,
                                  out + offset, dtype, out_stride, own_bias, false, false);
        } else {
            outsize_matmul(&workspace, &part.plain, x, dtype, x_stride, 1, tokens, out + offset,
                           dtype, out_stride, own_bias, false, false);
        }
    }
};

// Solves all the problems, whose tokens, biases and outputs are of `dtype`.
inline void multiply_group(const Workspace& workspace, const std::vector<Problem>& problems,
                           i64 dtype) {
    struct Task {
        const Problem* problem;
        i64 first_row;
        i64 rows;
    };
    auto is_dealt_out = [&](const Problem& problem) {
        return problem.token_bytes() <= workspace.bytes_per_thread();
    };
    i64 cost_left = 0;
    for (const Problem& problem : problems) {
        if (is_dealt_out(problem)) cost_left += problem.weight.outputs() * problem.row_cost();
    }

    // The tasks shrink toward the end, since every thread waits for the last one.
    std::vector<Task> tasks;
    for (const Problem& problem : problems) {
        i64 outputs = problem.weight.outputs();
        if (!is_dealt_out(problem)) {
            problem.multiply_rows(workspace, dtype, 0, outputs);
            continue;
        }
        i64 min_rows = ceil_div(MIN_TASK_WEIGHTS, problem.weight.inputs());
        for (i64 first = 0, rows = 0; first < outputs; first += rows) {
            i64 fair_rows = cost_left / (2 * workspace.threads) / problem.row_cost();
            rows = round_up(std::max(fair_rows, min_rows), problem.weight.row_multiple());
            rows = std::min(rows, outputs - first);
            tasks.push_back({&problem, first, rows});
            cost_left -= rows * problem.row_cost();
        }
    }
    workspace.run(tasks.size(), [&](i64 index, float* scratch) {
        const Task& task = tasks[index];
        task.problem->multiply_rows(workspace.of_thread(scratch), dtype, task.first_row, task.rows);
    });
    workspace.token_layout = NO_TOKENS;
}

}  // namespace
