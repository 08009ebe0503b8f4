// Simple operations on F32 rows, in the shapes for which ggml's kernels are slow. They do ggml's
// arithmetic. The operations are memory-bound, so this file is compiled only for AVX2.
#include <cmath>
#include <cstdlib>

#include "simd.h"
#include "work.h"

namespace simonlm {
namespace {

using namespace ISA;

constexpr int MIN_SHARED_ROW = 8192, MAX_SHORT_ROW = 8;

bool has_float_rows(const Tensor * tensor) {
    return tensor->type == Type::F32 && tensor->nb[0] == sizeof(float);
}

// MUL of each row by a number of its own, as a mixture weighs its experts' outputs.
// ggml loops over the rows' single elements.
bool implements_weigh_rows(const Tensor * node) {
    const Tensor * rows = node->src[0], * weights = node->src[1];
    return weights->ne[0] == 1 && weights->rows() == node->rows() && node->ne[3] == 1 &&
           node->ne[0] % LANES == 0 && has_float_rows(node) && has_float_rows(rows) &&
           weights->type == Type::F32;
}

void compute_weigh_rows(const ComputeParams & params, Tensor * node) {
    const int64_t width = node->ne[0];
    const auto [begin, end] = share_of(params, node->rows());
    for (int64_t row = begin; row < end; row++) {
        const int64_t i1 = row % node->ne[1], i2 = row / node->ne[1];
        const float * from = node->src[0]->row<float>(i1, i2);
        const Floats weight = broadcast(*node->src[1]->row<float>(i1, i2));
        float * to = node->row<float>(i1, i2);
        for (int64_t i = 0; i < width; i += LANES) store(to + i, load<Floats>(from + i) * weight);
    }
}

// GET_ROWS of long rows, such as a hybrid's recurrent states. ggml gives a row to one thread.
bool implements_get_long_rows(const Tensor * node) {
    const Tensor * table = node->src[0], * ids = node->src[1];
    return node->ne[0] >= MIN_SHARED_ROW && ids->rows() == 1 && has_float_rows(node) &&
           has_float_rows(table);
}

void compute_get_long_rows(const ComputeParams & params, Tensor * node) {
    const Tensor * table = node->src[0], * ids = node->src[1];
    const auto [begin, end] = share_of(params, node->ne[0]);
    for (int64_t i = 0; i < ids->ne[0]; i++) {
        const int32_t id = load<int32_t>(ids->row<char>(0) + i * ids->nb[0]);
        if (id < 0 || id >= table->ne[1]) std::abort();  // ggml asserts this too.
        std::memcpy(node->row<float>(i) + begin, table->row<float>(id) + begin,
                    (end - begin) * sizeof(float));
    }
}

// SET_ROWS of short rows in many planes, as a hybrid saves the snapshots of its convolution.
// ggml makes a call for each row, and doesn't share the planes among threads.
bool implements_set_short_rows(const Tensor * node) {
    const Tensor * rows = node->src[0], * ids = node->src[1];
    return node->ne[0] <= MAX_SHORT_ROW && ids->type == Type::I32 && ids->rows() == 1 &&
           has_float_rows(node) && has_float_rows(rows);
}

void compute_set_short_rows(const ComputeParams & params, Tensor * node) {
    const Tensor * rows = node->src[0], * ids = node->src[1];
    const int width = node->ne[0];
    const auto [begin, end] = share_of(params, node->ne[2]);
    for (int64_t i3 = 0; i3 < node->ne[3]; i3++) {
        for (int64_t i1 = 0; i1 < rows->ne[1]; i1++) {
            const int32_t id = load<int32_t>(ids->row<char>(0) + i1 * ids->nb[0]);
            if (id < 0 || id >= node->ne[1]) std::abort();
            for (int64_t i2 = begin; i2 < end; i2++) {
                const float * from = rows->row<float>(i1, i2, i3);
                float * to = node->row<float>(id, i2, i3);
                for (int i = 0; i < width; i++) to[i] = from[i];
            }
        }
    }
}

// A fused chain of ADD, MUL, SCALE and RMS_NORM on matrices of one shape. The second operand may
// be a single row, as a bias or a norm's weights are.
bool can_be_in_chain(const Tensor * node) {
    const bool is_binary = node->op == Op::ADD || node->op == Op::MUL;
    const bool only_scales = node->op == Op::SCALE && load<float>(node->op_params + 1) == 0;
    if (!is_binary && !only_scales && node->op != Op::RMS_NORM) return false;
    const auto is_matrix = [&](const Tensor * tensor) {
        return has_float_rows(tensor) && tensor->ne[0] == node->ne[0] &&
               tensor->rows() == tensor->ne[1];
    };
    if (node->ne[0] % 16 != 0 || !is_matrix(node) || !is_matrix(node->src[0])) return false;
    if (!is_binary) return true;
    const Tensor * second = node->src[1];
    return is_matrix(second) && (second->ne[1] == 1 || second->ne[1] == node->ne[1]);
}

// As in ggml, the squares are added as doubles. Their order then seldom changes the float mean.
float inverse_rms(const float * values, int64_t count, float epsilon) {
    using Quad = float __attribute__((vector_size(16)));
    using Doubles = double __attribute__((vector_size(32)));
    Doubles sums[4] = {};
    for (int64_t i = 0; i < count; i += 16) {
        UNROLL for (int part = 0; part < 4; part++) {
            const Quad four = load<Quad>(values + i + 4 * part);
            sums[part] += __builtin_convertvector(four * four, Doubles);
        }
    }
    const Doubles all = sums[0] + sums[1] + sums[2] + sums[3];
    const float mean = (all[0] + all[1] + all[2] + all[3]) / count;
    return 1 / std::sqrt(mean + epsilon);
}

void compute_row(const Tensor * node, int64_t row) {
    const int64_t width = node->ne[0];
    const float * from = node->src[0]->row<float>(row);
    float * to = node->row<float>(row);
    if (node->op == Op::ADD || node->op == Op::MUL) {
        const float * second = node->src[1]->row<float>(row % node->src[1]->ne[1]);
        const bool adds = node->op == Op::ADD;
        for (int64_t i = 0; i < width; i += LANES) {
            const Floats a = load<Floats>(from + i), b = load<Floats>(second + i);
            store(to + i, adds ? a + b : a * b);
        }
        return;
    }
    const float parameter = load<float>(node->op_params);
    const float factor = node->op == Op::SCALE ? parameter : inverse_rms(from, width, parameter);
    for (int64_t i = 0; i < width; i += LANES) store(to + i, load<Floats>(from + i) * factor);
}

void compute_chain(const ComputeParams & params, Tensor * node) {
    const FusedNode & chain = *FusedNode::of(node);
    const auto [begin, end] = share_of(params, chain.parts[0]->ne[1]);
    for (int64_t row = begin; row < end; row++) {
        for (int i = 0; i < chain.count; i++) compute_row(chain.parts[i], row);
    }
}

}  // namespace

const Kernel row_chain = {can_be_in_chain, no_work_buffer, compute_chain};
const Kernel weigh_rows = {implements_weigh_rows, no_work_buffer, compute_weigh_rows};
const Kernel get_long_rows = {implements_get_long_rows, no_work_buffer, compute_get_long_rows};
const Kernel set_short_rows = {implements_set_short_rows, no_work_buffer, compute_set_short_rows};

}  // namespace simonlm
