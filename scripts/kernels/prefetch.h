// Lets ggml's dot product of 6-bit weights ask for them early. patch.cmake puts it into quants.c.
//
// One token uses each weight once, and a CPU's own prefetcher can leave that loop waiting for memory.
#pragma once

// Off until simonlm/engine/llama/kernels.py turns it on.
static bool prefetch_on = false;

GGML_BACKEND_API void simonlm_prefetch(bool on);
void simonlm_prefetch(bool on) { prefetch_on = on; }

// Rows follow each other in memory. Past the last, a prefetch does nothing: it never faults.
static inline void prefetch_beyond(const block_q6_K * block) {
    // Measured: 8 KB into the second cache beats 1 to 4 KB into the first.
    enum { DISTANCE = 8192, LINE = 64, READ = 0, SECOND_CACHE = 2 };
    if (prefetch_on) {
        for (size_t at = 0; at < sizeof(*block); at += LINE) {
            __builtin_prefetch((const void *) ((uintptr_t) block + DISTANCE + at), READ, SECOND_CACHE);
        }
    }
}
