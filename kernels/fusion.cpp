#include "fusion.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace simonlm {
namespace {

// How many nodes after a product are searched for another of the same input. Between a layer's
// queries and its keys there may be a bias, a norm and RoPE.
constexpr size_t PRODUCT_WINDOW = 8;

bool computes(const Tensor * node) {
    const bool is_view = node->op == Op::RESHAPE || node->op == Op::VIEW ||
                         node->op == Op::PERMUTE || node->op == Op::TRANSPOSE;
    return node->op != Op::NONE && !is_view && (node->flags & MUST_COMPUTE) &&
           node->ne[0] * node->rows() > 0;
}

// ggml's allocator gives a tensor the memory of one that is no longer needed, so nodes that don't
// depend on each other may still have to keep their order.
bool overlap(const Tensor * a, const Tensor * b) {
    const char * a_start = a->row<char>(0), * b_start = b->row<char>(0);
    return a_start < b_start + ggml.nbytes(b) && b_start < a_start + ggml.nbytes(a);
}

bool can_move_before(const Tensor * product, const Tensor * other) {
    if (overlap(other, product) || overlap(other, product->src[1])) return false;
    return std::none_of(std::begin(other->src), std::end(other->src), [&](const Tensor * source) {
        return source && overlap(source, product);
    });
}

// Whether each row of `a` shares memory with no row of `b` but the one of its own index.
bool rows_are_independent(const Tensor * a, const Tensor * b) {
    if (!overlap(a, b)) return true;
    if (a->ne[1] != b->ne[1] || a->nb[1] != b->nb[1]) return false;
    const size_t distance = std::abs(a->row<char>(0) - b->row<char>(0));
    return distance + a->ne[0] * sizeof(float) <= a->nb[1];
}

// A chain takes one row through all its nodes before it starts on the next.
bool can_follow_by_rows(const Tensor * earlier, const Tensor * later) {
    if (earlier->ne[0] != later->ne[0] || earlier->ne[1] != later->ne[1]) return false;
    if (later->ne[1] == 1) return true;
    for (int i = 0; i < 2; i++) {
        if (later->src[i] && !rows_are_independent(earlier, later->src[i])) return false;
        if (earlier->src[i] && !rows_are_independent(later, earlier->src[i])) return false;
    }
    return rows_are_independent(earlier, later);
}

}  // namespace

FusedGraph::FusedGraph(const Graph & original, FindProductKernel product_kernel)
    : graph(original), original_(original), product_kernel_(product_kernel) {
    for (int index = 0; index < original.n_nodes; index++) {
        if (!computes(original.nodes[index])) continue;
        nodes_.push_back(original.nodes[index]);
        indexes_.push_back(index);
    }
    for (size_t place = 0; place < nodes_.size(); place++) {
        if (nodes_[place] && !fuse_glu(place) && !fuse_products(place)) fuse_row_chain(place);
    }
    nodes_.erase(std::remove(nodes_.begin(), nodes_.end(), nullptr), nodes_.end());
    graph.nodes = nodes_.data();
    graph.n_nodes = nodes_.size();
}

// Fuse a feed-forward layer's gate and up products with their SwiGLU. The products are then never
// written to memory, so no other node may need them.
bool FusedGraph::fuse_glu(size_t first) {
    const Kernel * kernel = product_kernel_(nodes_[first]);
    if (!kernel || first + 2 >= nodes_.size()) return false;
    const Tensor * gate = nodes_[first], * up = nodes_[first + 1], * glu = nodes_[first + 2];
    if (!up || !glu || glu->op != Op::GLU || glu->op_params[0] != SWIGLU) return false;
    if (glu->src[0] != gate || glu->src[1] != up || product_kernel_(up) != kernel) return false;
    const bool same_rows = gate->src[1] == up->src[1] && gate->src[2] == up->src[2] &&
                           std::equal(gate->src[0]->ne, gate->src[0]->ne + 4, up->src[0]->ne);
    // ggml counts the uses in the whole graph, of which this may be only the CPU's part.
    const Op ops[] = {gate->op, up->op, Op::GLU};
    const int * indexes = &indexes_[first];
    if (!same_rows || !ggml.can_fuse(&original_, indexes, 3, ops, indexes + 2, 1)) return false;
    const size_t places[] = {first, first + 1, first + 2};
    replace(places, 3, *kernel);
    return true;
}

// Products of one input with single matrices, such as attention's queries, keys and values.
bool FusedGraph::fuse_products(size_t first) {
    const Kernel * kernel = product_kernel_(nodes_[first]);
    const auto belongs = [&](const Tensor * node) {
        return node->op == Op::MUL_MAT && node->src[1] == nodes_[first]->src[1] &&
               node->src[0]->rows() == node->src[0]->ne[1] && product_kernel_(node) == kernel;
    };
    if (!kernel || !belongs(nodes_[first])) return false;
    size_t places[MAX_FUSED_PRODUCTS] = {first};
    int count = 1;
    const size_t end = std::min(nodes_.size(), first + 1 + PRODUCT_WINDOW);
    for (size_t place = first + 1; place < end && count < MAX_FUSED_PRODUCTS; place++) {
        const Tensor * node = nodes_[place];
        if (!node || !belongs(node)) continue;
        const auto can_pass = [&](const Tensor * other) {
            return !other || can_move_before(node, other);
        };
        if (std::all_of(&nodes_[first], &nodes_[place], can_pass)) places[count++] = place;
    }
    if (count > 1) replace(places, count, *kernel);
    return count > 1;
}

// Neighbouring operations on whole rows, such as a residual's sum and the norm after it.
bool FusedGraph::fuse_row_chain(size_t first) {
    size_t places[MAX_FUSED_PARTS];
    int count = 0;
    for (size_t place = first; place < nodes_.size() && count < MAX_FUSED_PARTS; place++) {
        const Tensor * node = nodes_[place];
        if (!node || !row_chain.implements(node)) break;
        const auto can_follow = [&](const Tensor * earlier) {
            return can_follow_by_rows(earlier, node);
        };
        if (!std::all_of(&nodes_[first], &nodes_[place], can_follow)) break;
        places[count++] = place;
    }
    if (count > 1) replace(places, count, row_chain);
    return count > 1;
}

// The fused node takes the place of its first part.
void FusedGraph::replace(const size_t * places, int count, const Kernel & kernel) {
    FusedNode & fused = fused_.emplace_back(kernel);
    for (int i = 0; i < count; i++) {
        fused.parts[fused.count++] = std::exchange(nodes_[places[i]], nullptr);
    }
    nodes_[places[0]] = &fused;
}

}  // namespace simonlm
