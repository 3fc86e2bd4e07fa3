// Runs tasks on torch's own OpenMP threads, in a workspace that the caller planned.
#pragma once
#include <atomic>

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

    float* shared() const { return (float*)memory; }

    // Calls task(index, the thread's scratch) for each index. Threads claim tasks one by one,
    // so a core that a disk reader has taken holds nobody up.
    template <class Task> void run(i64 count, Task task) const {
        std::atomic<i64> next{0};
        auto work = [&](i64 thread) {
            float* scratch = (float*)(memory + SHARED_BYTES + thread * THREAD_BYTES);
            for (i64 i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i, scratch);
        };
        if (count == 1 || threads == 1) return work(0);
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
