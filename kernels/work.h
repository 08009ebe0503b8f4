// Sharing a node's work among ggml's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

#include "kernels.h"

namespace simonlm {

// The range of items for the calling thread, where all items cost the same.
inline std::pair<int64_t, int64_t> share_of(const ComputeParams & params, int64_t items) {
    return {items * params.ith / params.nth, items * (params.ith + 1) / params.nth};
}

// Divides ggml's work buffer into arrays that each start on a cache line. Given no buffer, it only
// adds up their sizes.
class WorkBuffer {
public:
    explicit WorkBuffer(void * data)
        : start_(round_up(reinterpret_cast<intptr_t>(data), CACHE_LINE)) {}

    template <class T>
    T * take(int64_t count) {
        T * array = reinterpret_cast<T *>(start_ + used_);
        used_ += round_up(count * sizeof(T), CACHE_LINE);
        return array;
    }

    size_t size() const { return used_ + CACHE_LINE; }

private:
    intptr_t start_;
    size_t used_ = 0;
};

// A work-stealing queue of numbered items. Each thread starts on a range of its own, so that it
// reads memory in order, and then takes items from the ranges of slower threads.
class WorkQueue {
public:
    WorkQueue(WorkBuffer & buffer, int threads)
        : ranges_(buffer.take<Range>(threads)), threads_(threads) {}

    // Each thread fills its own range before a barrier, and gets the range's bounds.
    std::pair<int64_t, int64_t> fill(const ComputeParams & params, int64_t items) {
        const auto [begin, end] = share_of(params, items);
        new (ranges_ + params.ith) Range{begin, end};
        return {begin, end};
    }

    template <class Function>
    void drain(int thread, Function process) {
        drain_claims(thread, [&](int64_t first, int64_t end) {
            for (int64_t item = first; item < end; item++) process(item);
        });
    }

    // Call process(first, end) for each range of items that this thread claims.
    template <class Function>
    void drain_claims(int thread, Function process) {
        for (int i = 0; i < threads_; i++) {
            Range & range = ranges_[(thread + i) % threads_];
            while (const int64_t left = range.left()) {
                // An atomic addition waits for all earlier stores, so each claims several items.
                const int64_t count = ceil_div(left, CLAIM_DIVISOR);
                const int64_t first = range.next.fetch_add(count, std::memory_order_relaxed);
                if (first < range.end) process(first, std::min(first + count, range.end));
            }
        }
    }

private:
    // A claim takes half of what a range has left, so a core of half the others' speed holds up
    // none of them. Smaller claims measured 3% slower on small models.
    static constexpr int CLAIM_DIVISOR = 2;

    struct alignas(CACHE_LINE) Range {
        std::atomic<int64_t> next;
        int64_t end;

        int64_t left() const {
            return std::max<int64_t>(0, end - next.load(std::memory_order_relaxed));
        }
    };

    Range * ranges_;
    int threads_;
};

}  // namespace simonlm
