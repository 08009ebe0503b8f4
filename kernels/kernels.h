// What plugin.cpp calls. matmul.cpp, attention.cpp and recurrent.cpp are compiled once for each
// instruction set, into a namespace of that name, and once more for Zen 4.
#pragma once

#include <algorithm>
#include <cstring>

#include "ggml_abi.h"

namespace simonlm {

constexpr size_t CACHE_LINE = 64;

// Only an AMD CPU multiplies with Winograd's inner product. winograd.h says why.
extern const bool IS_AMD;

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

constexpr int MAX_FUSED_PARTS = 16, MAX_FUSED_PRODUCTS = 4;

// A node that stands for several of a graph's nodes. To ggml it is a custom operation on all
// threads, whose function is never called, since the plug-in takes the node first.
struct FusedNode : Tensor {
    explicit FusedNode(const Kernel & kernel) : Tensor{}, kernel(kernel) {
        op = Op::CUSTOM;
        flags = MUST_COMPUTE;
        std::fill_n(ne, 4, 1);
        const CustomOp custom = {nullptr, ALL_THREADS, nullptr};
        std::memcpy(op_params, &custom, sizeof custom);
        extra = &mark;
    }

    static const FusedNode * of(const Tensor * node) {
        const bool is_fused = node->op == Op::CUSTOM && node->extra == &mark;
        return is_fused ? static_cast<const FusedNode *>(node) : nullptr;
    }

    const Kernel & kernel;
    Tensor * parts[MAX_FUSED_PARTS];
    int count = 0;

private:
    static inline char mark;
};

inline size_t no_work_buffer(const Tensor *, int) { return 0; }

namespace avx2 { extern const Kernel matmul, attention, delta_net, convolution; }
namespace avx_vnni { extern const Kernel matmul, attention, delta_net, convolution; }
namespace avx512_vnni { extern const Kernel matmul, attention, delta_net, convolution; }
namespace zen4 { extern const Kernel matmul, attention, delta_net, convolution; }

extern const Kernel weigh_rows, get_long_rows, set_short_rows;
// This kernel computes only fused nodes. Its `implements` says which nodes may be their parts.
extern const Kernel row_chain;

}  // namespace simonlm
