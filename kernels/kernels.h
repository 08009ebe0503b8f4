// What plugin.cpp calls. matmul.cpp, attention.cpp and recurrent.cpp are compiled once for each
// instruction set, into a namespace of that name.
#pragma once

#include "ggml_abi.h"

namespace simonlm {

constexpr size_t CACHE_LINE = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The implementation of one kind of node. Each of ggml's threads calls `compute`, and all of them
// share a work buffer of `work_size` bytes.
struct Kernel {
    // Whether it can run this node on tensors in ggml's layout.
    bool (*implements)(const Tensor * node);
    size_t (*work_size)(const Tensor * node, int threads);
    void (*compute)(const ComputeParams & params, Tensor * node);
};

inline size_t no_work_buffer(const Tensor *, int) { return 0; }

namespace avx2 { extern const Kernel matmul, attention, delta_net, convolution; }
namespace avx_vnni { extern const Kernel matmul, attention, delta_net, convolution; }
namespace avx512_vnni { extern const Kernel matmul, attention, delta_net, convolution; }

extern const Kernel weigh_rows, get_long_rows, set_short_rows;

}  // namespace simonlm
