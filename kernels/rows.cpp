// Simple operations on F32 rows, in the shapes for which ggml's kernels are slow. Their results
// are ggml's to the bit. The operations are memory-bound, so this file is compiled only for AVX2.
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

}  // namespace

const Kernel weigh_rows = {implements_weigh_rows, no_work_buffer, compute_weigh_rows};
const Kernel get_long_rows = {implements_get_long_rows, no_work_buffer, compute_get_long_rows};
const Kernel set_short_rows = {implements_set_short_rows, no_work_buffer, compute_set_short_rows};

}  // namespace simonlm
