// Functions about the processor itself.
#include "simd.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

// Returns how many of the builds avx2, avx512, avx512vnni and avx512bf16 this processor can run.
// It is called in the baseline build, which every processor can.
EXPORT i64 outsize_x86_level() {
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (!has_avx2) return 0;
    bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    if (!has_avx512) return 1;
    if (!__builtin_cpu_supports("avx512vnni")) return 2;
#if defined(HAVE_AVX512BF16)
    if (__builtin_cpu_supports("avx512bf16")) return 4;
#endif
    return 3;
#else
    return 0;
#endif
}

// Drops a buffer from the caches, so that even a small one can measure the speed of RAM.
EXPORT void outsize_evict(const char* data, i64 bytes) {
    for (i64 i = 0; i < bytes; i += CACHE_LINE_BYTES) {
#if defined(__x86_64__)
        _mm_clflush(data + i);
#elif defined(__aarch64__) && defined(__linux__)
        asm volatile("dc civac, %0" : : "r"(data + i) : "memory");
#endif
    }
}
