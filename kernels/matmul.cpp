// MUL_MAT and MUL_MAT_ID: prepare the inputs, sort the tokens by the matrix that they need, and
// share the matrices' panels among the threads.
#include <type_traits>

#include "float_panel.h"
#include "panel.h"
#include "work.h"

namespace simonlm::ISA {
namespace {

// A run's totals and one slab of its inputs stay in the L1 and L2 caches. The limit is a multiple
// of each instruction set's MAX_TILE_TOKENS.
constexpr int MAX_RUN_TOKENS = 132;

// Tokens that one matrix multiplies together. `first` indexes the plan's sorted arrays.
struct Run {
    const char * matrix;
    int32_t first, count;
};

// Call visit(matrix, input, output) for each row of the result, with the indexes of its matrix and
// its input row. The matrix is -1 where a mixture has chosen no expert.
template <class Visit>
void for_each_output(const Tensor * node, Visit visit) {
    const Tensor * weights = node->src[0], * input = node->src[1];
    for (int64_t i3 = 0; i3 < node->ne[3]; i3++) {
        for (int64_t i2 = 0; i2 < node->ne[2]; i2++) {
            const int64_t first_input = (i3 * node->ne[2] + i2) * input->ne[1];
            if (node->op == Op::MUL_MAT_ID) {
                const Tensor * ids = node->src[2];
                for (int64_t i1 = 0; i1 < node->ne[1]; i1++) {
                    const int32_t expert = load<int32_t>(ids->row<char>(i2) + i1 * ids->nb[0]);
                    visit(expert, first_input + i1 % input->ne[1], node->row<float>(i1, i2));
                }
                continue;
            }
            const int64_t matrix = i3 * weights->ne[3] / node->ne[3] * weights->ne[2] +
                                   i2 * weights->ne[2] / node->ne[2];
            for (int64_t i1 = 0; i1 < node->ne[1]; i1++) {
                visit(matrix, first_input + i1, node->row<float>(i1, i2, i3));
            }
        }
    }
}

// The arrays that a product's threads share, in ggml's work buffer.
//
// `Operands` does what depends on the weights' type. Its `prepare` takes one slab of a token's
// inputs, and its `multiply` sets `totals` to the products of a panel with a run of tokens.
template <class Operands>
struct Product {
    Product(const Tensor * node, int threads, void * work)
        : node(node), weights(node->src[0]), matrices(weights->ne[2] * weights->ne[3]),
          panels(ceil_div(weights->ne[1], PANEL_ROWS)), buffer(work), queue(buffer, threads),
          operands(buffer, node->src[1]->rows(), weights->ne[0]) {
        ends = buffer.take<int32_t>(matrices);
        tokens = buffer.take<int32_t>(node->rows());
        outputs = buffer.take<float *>(node->rows());
        runs = buffer.take<Run>(matrices + node->rows() / MAX_RUN_TOKENS);
    }

    // Start on the weights that a thread will need first, while the inputs are being prepared.
    void prefetch_first_panel(int thread) const {
        if (matrices > 1) return;
        const char * panel = weights->row<char>(queue.first_item(thread, panels) * PANEL_ROWS);
        for (int offset = 0; offset < PREFETCH_BYTES; offset += CACHE_LINE) {
            prefetch_to_l1(reinterpret_cast<uintptr_t>(panel) + offset);
        }
    }

    void prepare_share(int thread, int threads) {
        const Tensor * input = node->src[1];
        const int64_t slabs = ceil_div(input->ne[0], SLAB), all = input->rows() * slabs;
        const int64_t begin = all * thread / threads, end = all * (thread + 1) / threads;
        for (int64_t token = begin / slabs; token * slabs < end; token++) {
            const int64_t plane = token / input->ne[1];
            const float * row = input->row<float>(token % input->ne[1], plane % input->ne[2],
                                                  plane / input->ne[2]);
            const int64_t last = std::min(slabs, end - token * slabs);
            for (int64_t slab = std::max<int64_t>(0, begin - token * slabs); slab < last; slab++) {
                const int count = std::min<int64_t>(SLAB, input->ne[0] - slab * SLAB);
                operands.prepare(token, row, slab * SLAB, count);
            }
        }
    }

    // Sort the result's rows by matrix with a counting sort, and queue each run's panels.
    void plan() {
        std::fill_n(ends, matrices, 0);
        for_each_output(node, [&](int64_t matrix, int64_t, float * output) {
            if (matrix < 0) std::fill_n(output, node->ne[0], 0.f);
            else ends[matrix]++;
        });
        int64_t run_count = 0;
        for (int32_t matrix = 0, first = 0; matrix < matrices; matrix++) {
            const int64_t count = ends[matrix], parts = ceil_div(count, MAX_RUN_TOKENS);
            ends[matrix] = first;
            for (int64_t part = 0; part < parts; part++) {
                const int32_t size = count * (part + 1) / parts - count * part / parts;
                runs[run_count++] = {weights->row<char>(matrix * weights->ne[1]), first, size};
                first += size;
            }
        }
        for_each_output(node, [&](int64_t matrix, int64_t input, float * output) {
            if (matrix < 0) return;
            tokens[ends[matrix]] = input;
            outputs[ends[matrix]++] = output;
        });
        queue.fill(run_count * panels);
    }

    void multiply(int64_t item) const {
        const Run run = runs[item / panels];
        const int64_t first_row = item % panels * PANEL_ROWS;
        const int rows = std::min<int64_t>(PANEL_ROWS, weights->ne[1] - first_row);
        Panel<Floats> totals[MAX_RUN_TOKENS];
        operands.multiply(run.matrix + first_row * weights->nb[1], rows, tokens + run.first,
                          run.count, totals, {outputs + run.first, first_row});
        for (int i = 0; i < run.count; i++) {
            float * output = outputs[run.first + i] + first_row;
            if (rows == PANEL_ROWS) std::memcpy(output, totals[i], sizeof totals[i]);
            else std::memcpy(output, totals[i], rows * sizeof(float));
        }
    }

    const Tensor * node, * weights;
    int64_t matrices, panels;
    WorkBuffer buffer;
    WorkQueue queue;
    Operands operands;
    int32_t * ends;    // For each matrix, where its rows end in `tokens` and `outputs`.
    int32_t * tokens;  // For each row of the result, in sorted order, the index of its input.
    float ** outputs;
    Run * runs;
};

// Call `function` with the product that suits the node's weights.
template <class Function>
void with_product(const Tensor * node, int threads, void * work, Function function) {
    const Type type = node->src[0]->type;
    if (type == Type::F16) function(Product<FloatOperands<Type::F16>>(node, threads, work));
    if (type == Type::BF16) function(Product<FloatOperands<Type::BF16>>(node, threads, work));
    Formats::visit(type, [&](auto * format) {
        using Format = std::remove_pointer_t<decltype(format)>;
        function(Product<QuantisedOperands<Format>>(node, threads, work));
    });
}

// Float weights may be in any buffer. Quantised ones must have been repacked.
bool implements(const Tensor * node) {
    const Tensor * weights = node->src[0], * input = node->src[1];
    if (weights->type != Type::F16 && weights->type != Type::BF16) return false;
    // Weights come from no operation. Nor does the scheduler's copy of a view, which has gaps.
    const bool contiguous = weights->nb[0] == 2 && weights->nb[1] == 2 * size_t(weights->ne[0]) &&
                            weights->nb[2] == weights->ne[1] * weights->nb[1] &&
                            weights->nb[3] == weights->ne[2] * weights->nb[2];
    return weights->op == Op::NONE && contiguous && weights->ne[0] % 16 == 0 &&
           input->type == Type::F32 && input->nb[0] == sizeof(float);
}

size_t work_size(const Tensor * node, int threads) {
    size_t size = 0;
    with_product(node, threads, nullptr, [&](auto && product) { size = product.buffer.size(); });
    return size;
}

void compute(const ComputeParams & params, Tensor * node) {
    with_product(node, params.nth, params.wdata, [&](auto && product) {
        product.prefetch_first_panel(params.ith);
        if (params.ith == 0) product.plan();
        product.prepare_share(params.ith, params.nth);
        ggml.barrier(params.threadpool);
        product.queue.drain(params.ith, [&](int64_t item) { product.multiply(item); });
    });
}

}  // namespace

const Kernel matmul = {implements, work_size, compute};

}  // namespace simonlm::ISA
