// Two probes of what this machine could do at best. limits.py compiles them for this CPU.
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 1 << 30, PREFETCH_BYTES = 8192, CHAINS = 12, ROUNDS = 20000000 };

typedef uint64_t Line __attribute__((vector_size(64)));
typedef uint64_t HalfLine __attribute__((vector_size(32)));

enum Prefetch { NONE, TO_L2, PACED_TO_L1 };

// Read one word of each cache line.
static double seconds_to_read(const char * memory, int threads, enum Prefetch prefetch) {
    const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        uint64_t sum = 0;
#pragma omp for schedule(dynamic, 1 << 15)
        for (size_t at = 0; at < BYTES - PREFETCH_BYTES; at += sizeof(Line)) {
            if (prefetch == TO_L2) __builtin_prefetch(memory + at + PREFETCH_BYTES, 0, 2);
            if (prefetch == PACED_TO_L1) {  // A CPU may drop prefetches that come too quickly.
                __builtin_prefetch(memory + at + PREFETCH_BYTES, 0, 3);
                __asm__ volatile(".rept 30\n nop\n .endr");
            }
            sum ^= *(uint64_t *) (memory + at);
        }
        __asm__ volatile("" : : "m"(sum));
    }
    return omp_get_wtime() - began;
}

// Which way of reading is fastest depends on the CPU.
double bytes_per_second(int threads) {
    static char * memory;
    if (!memory) {
        memory = aligned_alloc(2 << 20, BYTES);
#ifdef MADV_HUGEPAGE
        madvise(memory, BYTES, MADV_HUGEPAGE);
#endif
        memset(memory, 1, BYTES);
    }
    double least = seconds_to_read(memory, threads, NONE);
    for (enum Prefetch prefetch = TO_L2; prefetch <= PACED_TO_L1; prefetch++) {
        const double seconds = seconds_to_read(memory, threads, prefetch);
        if (seconds < least) least = seconds;
    }
    return BYTES / least;
}

// The peak rate of 8-bit multiply-adds, or 0 on a CPU that we can't probe. Without VNNI, this is
// the rate for weights of up to 7 bits. Those of 8 bits take twice the instructions.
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
#elif defined(__AVX2__) && !defined(__AVXVNNI__)
    const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        HalfLine sums[CHAINS] = {{0}}, bytes = {1}, pairs;
        for (int round = 0; round < ROUNDS; round++) {
#pragma GCC unroll 16
            for (int i = 0; i < CHAINS; i++) {
                __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
                                 : "+x"(sums[i]), "=&x"(pairs) : "x"(bytes));
            }
        }
    }
    return 32.0 * CHAINS * ROUNDS * threads / (omp_get_wtime() - began);
#else
    (void) threads;
    return 0;
#endif
}
