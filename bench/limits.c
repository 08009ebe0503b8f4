// Two probes of what this machine could do at best. limits.py compiles them for this CPU.
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, PREFETCH_BYTES = 8192, CHAINS = 12, ROUNDS = 20000000 };

typedef uint64_t Line __attribute__((vector_size(64)));

double bytes_per_second(int threads) {
    static char * memory;
    if (!memory) {
        memory = aligned_alloc(2 << 20, BYTES);
#ifdef MADV_HUGEPAGE
        madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
        memset(memory, 1, BYTES);
    }
    const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        // One word of each cache line is enough. Without AVX-512, a whole `Line` would be spilled.
        uint64_t sum = 0;
#pragma omp for schedule(dynamic, 1 << 15)
        for (size_t at = 0; at < BYTES - PREFETCH_BYTES; at += sizeof(Line)) {
            __builtin_prefetch(memory + at + PREFETCH_BYTES, 0, 2);  // Into L2, which is faster.
            sum ^= *(uint64_t *) (memory + at);
        }
        __asm__ volatile("" : : "m"(sum));
    }
    return BYTES / (omp_get_wtime() - began);
}

// The peak rate of 8-bit multiply-adds, or 0 on a CPU without AVX-512 VNNI.
double products_per_second(int threads) {
#ifdef __AVX512VNNI__
    const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        Line sums[CHAINS] = {{0}}, bytes = {1};
        for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 16
            for (int i = 0; i < CHAINS; i++) {
                __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(bytes));
            }
        }
    }
    return 64.0 * CHAINS * ROUNDS * threads / (omp_get_wtime() - began);
#else
    (void) threads;
    return 0;
#endif
}
