// What the kernels that work row by row share.
#pragma once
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

INLINE vec sigmoid(vec x) {
    return 1.f / (1.f + exp(-max(x, splat(-88.f))));  // Our exp takes no more than 88.
}

INLINE vec silu(vec x) { return x * sigmoid(x); }

// Reads min(count, LANES) pairs of neighbours, and parts their first values from their second.
template <class T> INLINE void load_pairs(const T* from, i64 count, vec& first, vec& second) {
    first = load(from, 2 * count);
    second = load(from + LANES, 2 * count - LANES);
    // Interleaving two vectors log2(LANES) + 1 times restores them, so one time fewer undoes one.
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec low = interleave<0>(first, second);
        second = interleave<LANES / 2>(first, second);
        first = low;
    }
}

}  // namespace
