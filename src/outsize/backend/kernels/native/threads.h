// Runs tasks on torch's own OpenMP threads, in a workspace that the caller planned.
#pragma once
#include <atomic>
#include <vector>

#include "simd.h"

#if defined(_OPENMP)
#include <omp.h>
#elif defined(__APPLE__)
#include <dispatch/dispatch.h>
#endif

// Mirrored in library.py.
constexpr i64 SHARED_BYTES = 8 << 20;
constexpr i64 THREAD_BYTES = 1 << 20;

struct Workspace {
    char* memory;  // SHARED_BYTES, then THREAD_BYTES for each thread
    i64 threads;
    mutable i64 packed;  // how the last matmul left its tokens in the shared part, or 0

    float* shared() const { return (float*)memory; }

    // Where to cut `count` rows into tasks. They shrink toward the end, since every thread waits for the last one.
    std::vector<i64> cuts(i64 count, i64 least, i64 most, i64 multiple) const {
        std::vector<i64> at{0};
        while (i64 left = count - at.back())
            at.push_back(at.back() + std::min(left, std::clamp(round_up(left / (2 * threads), multiple), least, most)));
        return at;
    }

    // Calls task(index, the thread's scratch) for each index. Threads claim tasks one by one,
    // so a core that a disk reader has taken holds nobody up.
    template <class Task> void run(i64 count, Task task) const {
        std::atomic<i64> next{0};
        auto work = [&](i64 thread) {
            float* scratch = (float*)(memory + SHARED_BYTES + thread * THREAD_BYTES);
            for (i64 i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i, scratch);
        };
        if (count <= 1 || threads == 1) return work(0);
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
        work(omp_get_thread_num());
#elif defined(__APPLE__)
        dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, &work, [](void* w, size_t i) { (*(decltype(work)*)w)(i); });
#else
        work(0);
#endif
    }
};
