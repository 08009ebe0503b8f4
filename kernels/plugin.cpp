// Attaches the kernels to a stock llama.cpp, as extra buffer types of ggml's CPU backend.
//
// llama.cpp puts a weight in the first buffer type that supports its operation, and ggml offers
// every node of a graph to the extra buffer types before it runs its own kernel. Fusion
// needs the whole graph, so the plug-in also wraps the function with which a backend computes one.
#include <cpuid.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "fusion.h"
#include "kernels.h"
#include "repack.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simonlm {

Ggml ggml;

namespace {

constexpr size_t HUGE_PAGE = 2 << 20;

constexpr size_t MAX_PLAIN_BYTES = 4 << 20;

std::atomic<int> repack_threads{1};
std::atomic<bool> loads_draft{false};

size_t byte_count(const Tensor * weights) { return weights->rows() * weights->nb[1]; }

// Small F32 weights, such as norms, are copied into our buffer as they are, for ggml's kernels.
// Left in the mapped file, each could keep 2 MB of its repacked neighbours resident.
bool is_plain(const Tensor * weights) { return weights->type == Type::F32; }

// Not every compiler's __builtin_cpu_supports knows the newer features, so those are read directly.
bool cpuid_bit(unsigned leaf, unsigned subleaf, int reg, int bit) {
    unsigned regs[4];
    return __get_cpuid_count(leaf, subleaf, regs, regs + 1, regs + 2, regs + 3) &&
           (regs[reg] >> bit & 1);
}

bool is_amd() {
    __builtin_cpu_init();  // A static initialiser may run before the compiler's own has done this.
    return __builtin_cpu_is("amd");
}

// With AVX-512 BF16, ggml multiplies two pairs of BF16 values where we would multiply one.
const bool HAS_AVX512_BF16 = cpuid_bit(7, 1, 0, 5);

struct Adapter : TensorTraits {
    Adapter(const Kernel & kernel) : kernel(kernel) {}

    bool work_size(int threads, const Tensor * node, size_t & size) override {
        size = kernel.work_size(node, threads);
        return true;
    }

    bool compute_forward(ComputeParams * params, Tensor * node) override {
        kernel.compute(*params, node);
        return true;
    }

    const Kernel & kernel;
};

// A fused node names its own kernel.
constexpr Kernel FUSED = {
    [](const Tensor * node) { return FusedNode::of(node) != nullptr; },
    [](const Tensor * node, int threads) {
        return FusedNode::of(node)->kernel.work_size(node, threads);
    },
    [](const ComputeParams & params, Tensor * node) {
        FusedNode::of(node)->kernel.compute(params, node);
    }};

struct Adapters {
    Adapter matmul, attention, delta_net, convolution;
    Adapter weigh_rows = simonlm::weigh_rows, get_long_rows = simonlm::get_long_rows;
    Adapter set_short_rows = simonlm::set_short_rows, fused = FUSED;
};

// The kernels of one instruction set, and the buffer type that holds weights in their layout.
struct Variant : ExtraBufferType {
    Variant(const char * name, bool (*runs_here)(), int panel_rows, Adapters kernels);

    bool supports_op(void * device, const Tensor * node) override;
    TensorTraits * get_tensor_traits(const Tensor * node) override;

    static Variant & of(const BufferType * type) {
        return *static_cast<Variant *>(static_cast<ExtraBufferType *>(type->context));
    }

    bool holds(const Tensor * tensor) const {
        return tensor && tensor->buffer && tensor->buffer->buft == &buffer_type;
    }

    bool holds_repacked(const Tensor * tensor) const { return holds(tensor) && !is_plain(tensor); }
    bool can_read_repacked(const Tensor * node) const;

    TensorTraits * offer(Adapter & adapter, const Tensor * node) const {
        return selected && adapter.kernel.implements(node) ? &adapter : nullptr;
    }

    const char * name;
    std::string buffer_name;
    bool (*runs_here)();
    int panel_rows;
    Adapters kernels;
    Adapter get_rows;
    BufferType buffer_type = {};
    std::atomic<bool> selected{false};
};

// Looking up token embeddings in the repacked matrix lets a tied output head share it.
void get_rows(const ComputeParams & params, Tensor * node) {
    const Tensor * weights = node->src[0], * ids = node->src[1];
    const int panel_rows = Variant::of(weights->buffer->buft).panel_rows;
    for (int64_t i = params.ith; i < ids->ne[0]; i += params.nth) {
        const int32_t id = ids->row<int32_t>(0)[i * ids->nb[0] / sizeof(int32_t)];
        if (id < 0 || id >= weights->ne[1]) std::abort();  // ggml asserts this too.
        dequantise_row(weights, id, panel_rows, node->row<float>(i));
    }
}

// It reads only repacked weights, so it implements nothing in ggml's layout.
constexpr Kernel GET_ROWS = {[](const Tensor *) { return false; }, no_work_buffer, get_rows};

// Weights go on huge pages, because a step reads them all and would otherwise miss the TLB.
Buffer * alloc_buffer(BufferType * type, size_t size) {
    void * memory;
    if (posix_memalign(&memory, HUGE_PAGE, size) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    BufferInterface interface = {};
    interface.free_buffer = [](Buffer * buffer) { std::free(buffer->context); };
    interface.get_base = [](Buffer * buffer) { return buffer->context; };
    interface.clear = [](Buffer * buffer, uint8_t value) {
        std::memset(buffer->context, value, buffer->size);
    };
    interface.set_tensor = [](Buffer * buffer, Tensor * weights, const void * data, size_t offset,
                              size_t bytes) {
        if (is_plain(weights)) {
            std::memcpy(weights->row<char>(0) + offset, data, bytes);
            return;
        }
        // llama.cpp always sets a weight whole, as ggml's own repacking requires too.
        if (offset != 0 || bytes != byte_count(weights)) std::abort();
        // Smaller weights make a draft model faster, and the target verifies all its tokens.
        std::vector<char> smaller;
        if (loads_draft && weights->type == Type::Q8_0) {
            smaller = requantise(weights, data, Type::Q5_0, repack_threads);
            data = smaller.data();
        }
        repack(weights, data, Variant::of(buffer->buft).panel_rows, repack_threads);
    };
    interface.get_tensor = [](Buffer * buffer, const Tensor * weights, void * data, size_t offset,
                              size_t bytes) {
        if (is_plain(weights)) std::memcpy(data, weights->row<char>(0) + offset, bytes);
        else unrepack(weights, offset, bytes, Variant::of(buffer->buft).panel_rows, data);
    };
    return ggml.buffer_init(type, interface, memory, size);
}

Variant::Variant(const char * name, bool (*runs_here)(), int panel_rows, Adapters kernels)
    : name(name), buffer_name(std::string("CPU_") + name), runs_here(runs_here),
      panel_rows(panel_rows), kernels(kernels), get_rows(GET_ROWS) {
    buffer_type.get_name = [](BufferType * type) { return of(type).buffer_name.c_str(); };
    buffer_type.alloc_buffer = alloc_buffer;
    buffer_type.get_alignment = [](BufferType *) { return CACHE_LINE; };
    buffer_type.get_alloc_size = [](BufferType * type, const Tensor * weights) {
        if (is_plain(weights)) return byte_count(weights);
        return repacked_size(weights, of(type).panel_rows);
    };
    buffer_type.context = static_cast<ExtraBufferType *>(this);
}

// ggml asks this of any node that has a source in our buffer. llama.cpp also asks it of a trial
// node to choose a weight's buffer, and that weight has no data yet.
bool Variant::supports_op(void *, const Tensor * node) {
    for (const Tensor * source : node->src) {
        if (!holds(source)) continue;
        const bool on_trial = !source->data;
        if (on_trial && !selected) return false;
        if (is_plain(source)) {
            if (on_trial && byte_count(source) > MAX_PLAIN_BYTES) return false;
        } else if (source != node->src[0] || !can_read_repacked(node)) {
            return false;
        }
    }
    return true;
}

bool Variant::can_read_repacked(const Tensor * node) const {
    const Tensor * weights = node->src[0], * input = node->src[1];
    if (!can_repack(weights->type)) return false;
    const bool one_matrix = weights->rows() == weights->ne[1];
    switch (node->op) {
        case Op::MUL_MAT:
        case Op::MUL_MAT_ID:
            return input->type == Type::F32 && input->nb[0] == sizeof(float) &&
                   (one_matrix || weights->ne[1] % panel_rows == 0);
        case Op::GET_ROWS:
            // Graphs read some other embedding tables through views, which need ggml's layout.
            if (!weights->data) return std::strcmp(weights->name, "token_embd.weight") == 0;
            return one_matrix && input->rows() == 1;
        default:
            return false;
    }
}

TensorTraits * Variant::get_tensor_traits(const Tensor * node) {
    switch (node->op) {
        case Op::MUL_MAT:
        case Op::MUL_MAT_ID:
            if (holds_repacked(node->src[0])) return &kernels.matmul;
            if (node->src[0]->type == Type::BF16 && HAS_AVX512_BF16) return nullptr;
            return offer(kernels.matmul, node);
        case Op::GET_ROWS:
            return holds_repacked(node->src[0]) ? &get_rows : offer(kernels.get_long_rows, node);
        case Op::SET_ROWS:
            return offer(kernels.set_short_rows, node);
        case Op::MUL:
            return offer(kernels.weigh_rows, node);
        case Op::FLASH_ATTN_EXT:
            return offer(kernels.attention, node);
        case Op::GATED_DELTA_NET:
            return offer(kernels.delta_net, node);
        case Op::SSM_CONV:
            return offer(kernels.convolution, node);
        case Op::CUSTOM:
            return FUSED.implements(node) ? &kernels.fused : nullptr;
        default:
            return nullptr;
    }
}

bool has_avx2() {
    const bool f16c = cpuid_bit(1, 0, 2, 29);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
}

bool has_avx_vnni() { return has_avx2() && cpuid_bit(7, 1, 0, 4); }

bool has_avx512_vnni() {
    return has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

// Of AMD's CPUs with AVX-512, only Zen 4 lacks VP2INTERSECT.
bool is_zen4() { return is_amd() && has_avx512_vnni() && !cpuid_bit(7, 0, 3, 8); }

#define KERNELS_OF(isa) Adapters{isa::matmul, isa::attention, isa::delta_net, isa::convolution}

// The fastest comes first.
Variant variants[] = {
    {"avx512-vnni", has_avx512_vnni, 32, is_zen4() ? KERNELS_OF(zen4) : KERNELS_OF(avx512_vnni)},
    {"avx-vnni", has_avx_vnni, 16, KERNELS_OF(avx_vnni)},
    {"avx2", has_avx2, 16, KERNELS_OF(avx2)},
};

const Kernel * product_kernel(const Tensor * node) {
    if (node->op != Op::MUL_MAT && node->op != Op::MUL_MAT_ID) return nullptr;
    for (const Variant & variant : variants) {
        if (variant.holds_repacked(node->src[0])) return &variant.kernels.matmul.kernel;
    }
    return nullptr;
}

// ggml's own functions, which the two below stand in for.
Backend * (*init_stock_backend)(Device *, const char *);
std::atomic<int (*)(Backend *, Graph *)> compute_stock_graph;

int compute_graph(Backend * backend, Graph * graph) {
    const auto is_selected = [](const Variant & variant) { return variant.selected.load(); };
    if (std::none_of(std::begin(variants), std::end(variants), is_selected)) {
        return compute_stock_graph.load()(backend, graph);
    }
    // A model and its draft take turns, and each often reuses its graph. The latest comes first.
    thread_local std::unique_ptr<FusedGraph> recent[2];
    const auto matches = [&](const auto & fused) {
        return fused && graph->uid != 0 && fused->graph.uid == graph->uid;
    };
    if (!matches(recent[0])) std::swap(recent[0], recent[1]);
    if (!matches(recent[0])) recent[0] = std::make_unique<FusedGraph>(*graph, product_kernel);
    return compute_stock_graph.load()(backend, &recent[0]->graph);
}

Backend * init_backend(Device * device, const char * params) {
    Backend * backend = init_stock_backend(device, params);
    if (backend) {
        compute_stock_graph = backend->graph_compute;
        backend->graph_compute = compute_graph;
    }
    return backend;
}

template <class Function>
bool look_up(void * library, const char * name, Function & function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
}

}  // namespace

const bool IS_AMD = is_amd();

// Register the buffer types. `cpu_backend` is the CPU's ggml_backend_reg_t, whose address is in the
// library to attach to. Call this once, before any model loads: ggml copies its list only once.
EXPORT bool simonlm_attach(void * cpu_backend, Device * cpu_device) {
    Dl_info info;
    if (!dladdr(cpu_backend, &info)) return false;
    void * library = dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    const char * extra_buffer_types = "_Z39ggml_backend_cpu_get_extra_buffer_typesv";
    if (!library || !look_up(library, extra_buffer_types, ggml.extra_buffer_types) ||
        !look_up(library, "ggml_backend_buffer_init", ggml.buffer_init) ||
        !look_up(library, "ggml_get_type_traits", ggml.type_traits) ||
        !look_up(library, "ggml_barrier", ggml.barrier) ||
        !look_up(library, "ggml_nbytes", ggml.nbytes) ||
        !look_up(library, "ggml_can_fuse_subgraph_ext", ggml.can_fuse)) {
        return false;
    }
    if (!init_stock_backend) {
        init_stock_backend = std::exchange(cpu_device->init_backend, init_backend);
    }
    std::vector<BufferType *> & types = ggml.extra_buffer_types();
    for (Variant & variant : variants) {
        variant.buffer_type.device = cpu_device;
        if (variant.runs_here()) types.insert(types.begin(), &variant.buffer_type);
    }
    return true;
}

// The name of the `index`th fastest instruction set that this CPU has, or null.
EXPORT const char * simonlm_instruction_set(int index) {
    for (const Variant & variant : variants) {
        if (variant.runs_here() && index-- == 0) return variant.name;
    }
    return nullptr;
}

// Choose the instruction set for the weights loaded from now on, and for nodes that use none.
// A null name chooses ggml's kernels. Call this only while no graph is being computed.
// With `draft`, those weights are a draft model's, and any in Q8_0 are requantised to Q5_0.
EXPORT void simonlm_select(const char * name, int threads, bool draft) {
    repack_threads = threads;
    loads_draft = draft;
    for (Variant & variant : variants) {
        variant.selected = name && std::strcmp(name, variant.name) == 0;
    }
}

}  // namespace simonlm
