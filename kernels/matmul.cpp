// MUL_MAT and MUL_MAT_ID: prepare the inputs, sort the tokens by the matrix that they need, and
// share the matrices' panels among the threads. A fused node has several products of one input.
#include <type_traits>

#include "float_panel.h"
#include "panel.h"
#include "winograd.h"
#include "work.h"

namespace simonlm::ISA {
namespace {

// A run's totals and one slab of its inputs stay in the L1 and L2 caches. The limit is a multiple
// of each instruction set's MAX_TILE_TOKENS.
constexpr int MAX_RUN_TOKENS = 132;

template <class Kind>
constexpr Operands OPERANDS = {Kind::input_bytes, Kind::prepare, Kind::multiply};

const Operands * operands_for(const Tensor * node) {
    const Tensor * weights = node->src[0];
    const Type type = weights->type;
#if defined(__AVX512VNNI__)
    // A mixture divides its tokens among its experts, so this is the mean for one matrix.
    const int64_t mean_tokens = node->rows() / (weights->ne[2] * weights->ne[3]);
    if (type == Type::Q4_K && IS_AMD && mean_tokens > MAX_LONE_TILE_TOKENS) {
        return &OPERANDS<QuantisedOperands<PairedQ4_K>>;
    }
#endif
    if (type == Type::F32) return &OPERANDS<FloatOperands<Type::F32>>;
    if (type == Type::F16) return &OPERANDS<FloatOperands<Type::F16>>;
    if (type == Type::BF16) return &OPERANDS<FloatOperands<Type::BF16>>;
    const Operands * found = nullptr;
    Formats::visit(type, [&](auto * format) {
        found = &OPERANDS<QuantisedOperands<std::remove_pointer_t<decltype(format)>>>;
    });
    return found;
}

// Call visit(matrix, input) for each row of the result in order, with the indexes of its matrix and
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
                    visit(std::max(expert, -1), first_input + i1 % input->ne[1]);
                }
                continue;
            }
            const int64_t matrix = i3 * weights->ne[3] / node->ne[3] * weights->ne[2] +
                                   i2 * weights->ne[2] / node->ne[2];
            for (int64_t i1 = 0; i1 < node->ne[1]; i1++) visit(matrix, first_input + i1);
        }
    }
}

// Tokens that one matrix multiplies together. `first` indexes the plan's sorted arrays.
struct Run {
    int32_t matrix, first, count;
};

// The result's rows, sorted by matrix. Each thread makes a plan of its own, which is quicker than
// reading one from another core's cache.
struct Plan {
    Plan(const Tensor * node, WorkBuffer & buffer)
        : node(node), matrices(node->src[0]->ne[2] * node->src[0]->ne[3]) {
        ends = buffer.take<int32_t>(1 + matrices);
        tokens = buffer.take<int32_t>(node->rows());
        outputs = buffer.take<int32_t>(node->rows());
        runs = buffer.take<Run>(1 + matrices + node->rows() / MAX_RUN_TOKENS);
    }

    // This is a counting sort.
    void sort() {
        std::fill_n(ends, 1 + matrices, 0);
        for_each_output(node, [&](int64_t matrix, int64_t) { ends[1 + matrix]++; });
        for (int32_t matrix = -1, first = 0; matrix < matrices; matrix++) {
            const int64_t count = ends[1 + matrix], parts = ceil_div(count, MAX_RUN_TOKENS);
            ends[1 + matrix] = first;
            for (int64_t part = 0; part < parts; part++) {
                const int32_t size = count * (part + 1) / parts - count * part / parts;
                runs[run_count++] = {matrix, first, size};
                first += size;
            }
        }
        int32_t output = 0;
        for_each_output(node, [&](int64_t matrix, int64_t input) {
            tokens[ends[1 + matrix]] = input;
            outputs[ends[1 + matrix]++] = output++;
        });
    }

    const Tensor * node;
    int64_t matrices, run_count = 0;
    int32_t * ends;  // For each matrix from -1 on, where its rows end in `tokens` and `outputs`.
    int32_t * tokens, * outputs;  // For each sorted row, its index in the input and in the result.
    Run * runs;
};

// One tensor of weights, with the inputs in the form that its type needs.
struct Factor {
    const Tensor * weights;
    const Operands * operands;
    Inputs inputs;
    bool prepares_inputs;  // Factors of one type share their inputs, and the first prepares them.

    int64_t panels() const { return ceil_div(weights->ne[1], PANEL_ROWS); }

    const char * panel(const Run & run, int64_t first_row) const {
        return weights->row<char>(run.matrix * weights->ne[1] + first_row);
    }
};

// Multiply each value in `up` by its gate x times the sigmoid of x.
void apply_swiglu(const Panel<Floats> * gates, Panel<Floats> * up, int count) {
    for (int i = 0; i < count; i++) {
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            const Floats x = gates[i][v], e = exp(-max(x, -x));
            up[i][v] = x * (x < 0.f ? e : broadcast(1)) / (1.f + e) * up[i][v];
        }
    }
}

// One thread's view of the products of one input. A work item is a run and a panel of a result.
class Products {
public:
    // With a `glu`, the nodes are its gate and up products, and only its own result is written.
    Products(Tensor * const * nodes, int count, const Tensor * glu, int threads, void * work)
        : nodes_(nodes), count_(count), glu_(glu), input_(nodes[0]->src[1]), buffer_(work),
          queue_(buffer_, threads) {
        for (int i = 0; i < count; i++) {
            const Tensor * weights = nodes[i]->src[0];
            const Operands * operands = operands_for(nodes[i]);
            const Factor * same = std::find_if(factors_, factors_ + i, [&](const Factor & each) {
                return each.operands == operands;
            });
            if (same < factors_ + i) {
                factors_[i] = {weights, operands, same->inputs, false};
            } else {
                const size_t bytes = operands->input_bytes(input_->rows(), input_->ne[0]);
                const Inputs inputs = {buffer_.take<char>(bytes), input_->rows(), input_->ne[0]};
                factors_[i] = {weights, operands, inputs, true};
            }
            if (i == 0 || !glu) panels_ += factors_[i].panels();
        }
        WorkBuffer measure(nullptr);
        Plan(nodes[0], measure);
        plan_bytes_ = measure.size();
        plans_ = buffer_.take<char>(threads * plan_bytes_);
    }

    size_t work_size() const { return buffer_.size(); }

    // No result is written before the barrier, since a GLU's may be in the input's memory.
    void compute(const ComputeParams & params) {
        WorkBuffer own(plans_ + params.ith * plan_bytes_);
        Plan plan(nodes_[0], own);
        plan.sort();
        const auto [begin, end] = queue_.fill(params, plan.run_count * panels_);
        if (begin < end) prefetch_weights(item(plan, begin));
        prepare_share(params);
        ggml.barrier(params.threadpool);
        queue_.drain_claims(params.ith, [&](int64_t first, int64_t last) {
            while (first < last) first += multiply(plan, item(plan, first), last - first);
        });
    }

private:
    struct Item {
        Run run;
        int factor;
        int64_t first_row;
    };

    // One panel's rows of a result.
    struct Rows {
        int64_t first;
        int count;
        Destination destination;
    };

    Item item(const Plan & plan, int64_t index) const {
        int64_t panel = index % panels_;
        int factor = 0;
        while (panel >= factors_[factor].panels()) panel -= factors_[factor++].panels();
        return {plan.runs[index / panels_], factor, panel * PANEL_ROWS};
    }

    // Start on the weights that a thread will need first, while the inputs are being prepared.
    void prefetch_weights(const Item & first) const {
        if (first.run.matrix < 0) return;
        const char * panel = factors_[first.factor].panel(first.run, first.first_row);
        for (int offset = 0; offset < prefetch_bytes(first.run.count); offset += CACHE_LINE) {
            prefetch_from_memory(reinterpret_cast<uintptr_t>(panel) + offset);
        }
    }

    void prepare_share(const ComputeParams & params) const {
        const int64_t slabs = ceil_div(input_->ne[0], SLAB);
        const auto [begin, end] = share_of(params, input_->rows() * slabs);
        for (int64_t token = begin / slabs; token * slabs < end; token++) {
            const int64_t plane = token / input_->ne[1];
            const float * row = input_->row<float>(token % input_->ne[1], plane % input_->ne[2],
                                                   plane / input_->ne[2]);
            const int64_t last = std::min(slabs, end - token * slabs);
            for (int64_t slab = std::max<int64_t>(0, begin - token * slabs); slab < last; slab++) {
                const int count = std::min<int64_t>(SLAB, input_->ne[0] - slab * SLAB);
                for (const Factor * factor = factors_; factor < factors_ + count_; factor++) {
                    if (!factor->prepares_inputs) continue;
                    factor->operands->prepare(factor->inputs, token, row, slab * SLAB, count);
                }
            }
        }
    }

    // Compute up to `wanted` panels from the item's on, and return how many. A small run takes many
    // at once, because memory is slower if a GLU often changes between its two matrices.
    int multiply(const Plan & plan, const Item & item, int64_t wanted) const {
        const Run & run = item.run;
        const Tensor * result = glu_ ? glu_ : nodes_[item.factor];
        const int panels = std::min({wanted, int64_t(MAX_RUN_TOKENS / run.count),
                                     ceil_div(result->ne[0] - item.first_row, PANEL_ROWS)});
        const auto rows_of = [&](int panel) {
            const int64_t first = item.first_row + panel * PANEL_ROWS;
            const int count = std::min<int64_t>(PANEL_ROWS, result->ne[0] - first);
            return Rows{first, count,
                        {result->row<float>(0) + first, result->ne[0], plan.outputs + run.first}};
        };
        const auto multiply_by = [&](const Factor & factor, const Rows & rows,
                                     Panel<Floats> * totals) {
            if (run.matrix < 0) {
                std::memset(totals, 0, run.count * sizeof *totals);
                return;
            }
            factor.operands->multiply(factor.inputs, factor.panel(run, rows.first), rows.count,
                                      plan.tokens + run.first, run.count, totals, rows.destination);
        };
        Panel<Floats> gates[MAX_RUN_TOKENS], totals[MAX_RUN_TOKENS];
        for (int panel = 0; glu_ && panel < panels; panel++) {
            multiply_by(factors_[0], rows_of(panel), gates + panel * run.count);
        }
        // Each panel is finished at once, while the next one's weights are on their way.
        for (int panel = 0; panel < panels; panel++) {
            const Rows rows = rows_of(panel);
            multiply_by(factors_[glu_ ? 1 : item.factor], rows, totals);
            if (glu_) apply_swiglu(gates + panel * run.count, totals, run.count);
            for (int i = 0; i < run.count; i++) {
                float * to = rows.destination.row(i);
                if (rows.count == PANEL_ROWS) std::memcpy(to, totals[i], sizeof *totals);
                else std::memcpy(to, totals[i], rows.count * sizeof(float));
            }
        }
        return panels;
    }

    Tensor * const * nodes_;
    int count_;
    const Tensor * glu_, * input_;
    WorkBuffer buffer_;
    WorkQueue queue_;
    Factor factors_[MAX_FUSED_PRODUCTS];
    int64_t panels_ = 0;  // All the results together have this many panels.
    size_t plan_bytes_;
    char * plans_;
};

// `node` is a product or a fused node, and must outlive the result.
Products products_of(Tensor * const & node, int threads, void * work) {
    const FusedNode * fused = FusedNode::of(node);
    if (!fused) return {&node, 1, nullptr, threads, work};
    const Tensor * last = fused->parts[fused->count - 1];
    if (last->op == Op::GLU) return {fused->parts, 2, last, threads, work};
    return {fused->parts, fused->count, nullptr, threads, work};
}

// Float weights may be in any buffer. Quantised ones must have been repacked.
//
// A mixture's router is F32. ggml rounds its product differently for a lone token, which can choose
// another expert, so that a draft would change the reply.
bool implements(const Tensor * node) {
    const Tensor * weights = node->src[0], * input = node->src[1];
    const Type type = weights->type;
    if (type != Type::F32 && type != Type::F16 && type != Type::BF16) return false;
    if (node->op_params[1] == HADAMARD) return false;  // ggml has a fast transform for this matrix.
    const size_t size = type == Type::F32 ? 4 : 2;
    // Weights come from no operation. Nor does the scheduler's copy of a view, which has gaps.
    const bool contiguous = weights->nb[0] == size && weights->nb[1] == size * weights->ne[0] &&
                            weights->nb[2] == weights->ne[1] * weights->nb[1] &&
                            weights->nb[3] == weights->ne[2] * weights->nb[2];
    return weights->op == Op::NONE && contiguous && weights->ne[0] % 16 == 0 &&
           input->type == Type::F32 && input->nb[0] == sizeof(float);
}

size_t work_size(const Tensor * node, int threads) {
    return products_of(const_cast<Tensor *>(node), threads, nullptr).work_size();
}

void compute(const ComputeParams & params, Tensor * node) {
    products_of(node, params.nth, params.wdata).compute(params);
}

}  // namespace

const Kernel matmul = {implements, work_size, compute};

}  // namespace simonlm::ISA
