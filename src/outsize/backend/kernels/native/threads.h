// Runs tasks on torch's own OpenMP threads, in a workspace that the caller has allocated.
#pragma once
#include <atomic>
#include <vector>

#include "simd.h"

#if defined(_OPENMP)
#include <omp.h>
#elif defined(__APPLE__)
#include <dispatch/dispatch.h>
#endif

// These and Workspace are mirrored in library.py.
constexpr i64 SHARED_BYTES = 8 << 20;
constexpr i64 THREAD_BYTES = 1 << 20;

// How the previous matmul left its tokens in the shared memory. The next may reuse them.
enum TokenLayout : i64 { NO_TOKENS, FLOAT_TILES, PAIR_TILES, BYTE_TILES };

struct Workspace {
    char* memory;  // It has SHARED_BYTES, and then THREAD_BYTES of scratch for each thread.
    i64 threads;
    mutable i64 token_layout;
    i64 shared_bytes;
    i64 first_thread;  // It is 0, except in what `of_thread` returns.

    float* shared() const { return (float*)(memory + first_thread * shared_bytes); }

    // Returns the part of the shared memory that each thread gets in `of_thread`.
    i64 bytes_per_thread() const { return shared_bytes / threads / 4096 * 4096; }

    // Returns a workspace in which the thread that owns `scratch` can run a whole kernel alone.
    Workspace of_thread(const float* scratch) const {
        i64 thread = ((const char*)scratch - memory - SHARED_BYTES) / THREAD_BYTES;
        return {memory, 1, NO_TOKENS, bytes_per_thread(), thread};
    }

    // Cuts `rows` rows into tasks, and returns their boundaries. The tasks shrink toward the end,
    // since every thread waits for the last one.
    std::vector<i64> task_bounds(i64 rows, i64 min_rows, i64 max_rows, i64 multiple) const {
        std::vector<i64> bounds{0};
        while (i64 rows_left = rows - bounds.back()) {
            i64 fair_share = round_up(rows_left / (2 * threads), multiple);
            i64 task_rows = std::min(rows_left, std::clamp(fair_share, min_rows, max_rows));
            bounds.push_back(bounds.back() + task_rows);
        }
        return bounds;
    }

    // Calls task(index, scratch) for each index, where `scratch` is the calling thread's own.
    // Threads claim tasks one by one, so a core that a disk reader has taken holds nobody up.
    template <class Task> void run(i64 num_tasks, Task task) const {
        std::atomic<i64> next_task{0};
        auto work = [&](i64 thread) {
            i64 scratch_offset = SHARED_BYTES + (first_thread + thread) * THREAD_BYTES;
            float* scratch = (float*)(memory + scratch_offset);
            auto claim = [&] { return next_task.fetch_add(1, std::memory_order_relaxed); };
            for (i64 index; (index = claim()) < num_tasks;) {
                task(index, scratch);
            }
        };
        if (num_tasks <= 1 || threads == 1) return work(0);
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
        work(omp_get_thread_num());
#elif defined(__APPLE__)
        dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, &work, [](void* context, size_t thread) {
            (*(decltype(work)*)context)(thread);
        });
#else
        work(0);
#endif
    }
};
