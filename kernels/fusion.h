// Rewriting a graph so that one node does the work of several.
//
// Between two nodes, the threads wait at a barrier and fetch each other's results, and no weights
// are read. That is a large part of a step on a small model or on fast memory.
#pragma once

#include <deque>

#include "kernels.h"

namespace simonlm {

// The kernel for a product on repacked weights, or null for any other node.
using FindProductKernel = const Kernel * (*)(const Tensor * node);

// A copy of a graph with fused nodes, and without the nodes that compute nothing. The original is
// left as it is, since llama.cpp computes it again for a batch of the same shape.
class FusedGraph {
public:
    FusedGraph(const Graph & original, FindProductKernel product_kernel);

    Graph graph;

private:
    bool fuse_glu(size_t first);
    bool fuse_products(size_t first);
    bool fuse_row_chain(size_t first);
    void replace(const size_t * places, int count, const Kernel & kernel);

    const Graph & original_;
    FindProductKernel product_kernel_;
    std::vector<Tensor *> nodes_;  // A node that has moved into a fused one is null for a while.
    std::vector<int> indexes_;     // Where each of `nodes_` is in the original.
    std::deque<FusedNode> fused_;
};

}  // namespace simonlm
