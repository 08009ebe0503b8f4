// The part of ggml's binary interface that the plug-in uses, at the pinned llama.cpp.
//
// ggml's headers for extra buffer types are private, and no wheel has them. Declaring the layouts
// here lets the library build with a compiler alone. tests/kernels/abi_check.cpp compares each
// declaration with the real headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace simonlm {

enum class Type : int {  // ggml_type
    F32 = 0, F16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14,
    IQ4_NL = 20, IQ4_XS = 23, I32 = 26, BF16 = 30, MXFP4 = 39,
};

enum class Op : int {  // ggml_op
    NONE = 0, ADD = 2, MUL = 6, RMS_NORM = 24, MUL_MAT = 28, MUL_MAT_ID = 29, SCALE = 31,
    RESHAPE = 35, VIEW = 36, PERMUTE = 37, TRANSPOSE = 38, GET_ROWS = 39, SET_ROWS = 41,
    FLASH_ATTN_EXT = 71, SSM_CONV = 73, GATED_DELTA_NET = 83, CUSTOM = 93, GLU = 98,
};

constexpr int SWIGLU = 2;         // GGML_GLU_OP_SWIGLU
constexpr int HADAMARD = 1;       // GGML_HINT_SRC0_IS_HADAMARD
constexpr int MUST_COMPUTE = 16;  // GGML_TENSOR_FLAG_COMPUTE
constexpr int ALL_THREADS = -1;   // GGML_N_TASKS_MAX

struct Buffer;
struct BufferType;

struct Tensor {  // ggml_tensor
    Type type;
    Buffer * buffer;
    int64_t ne[4];
    size_t nb[4];
    Op op;
    int32_t op_params[16];
    int32_t flags;
    Tensor * src[10];
    Tensor * view_src;
    size_t view_offs;
    void * data;
    char name[64];
    void * extra;
    char padding[8];

    int64_t rows() const { return ne[1] * ne[2] * ne[3]; }

    template <class T>
    T * row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
        char * start = static_cast<char *>(data) + i1 * nb[1] + i2 * nb[2] + i3 * nb[3];
        return reinterpret_cast<T *>(start);
    }
};

using Unused = void (*)();  // An optional callback that the plug-in leaves null.

struct CustomOp {  // ggml_custom_op_params
    Unused fun;
    int n_tasks;
    void * userdata;
};

struct Graph {  // ggml_cgraph
    int size, n_nodes, n_leafs;
    Tensor ** nodes;
    uint64_t unused[8];
    uint64_t uid;  // Unless it is 0, a graph with the same one has the same nodes and memory.
};

struct Backend {  // The start of ggml_backend.
    void * guid;
    Unused earlier_functions[12];
    int (*graph_compute)(Backend *, Graph *);
};

struct Device {  // The start of ggml_backend_device.
    Unused earlier_functions[5];
    Backend * (*init_backend)(Device *, const char * params);
};

struct BufferType {  // ggml_backend_buffer_type
    const char * (*get_name)(BufferType *);
    Buffer * (*alloc_buffer)(BufferType *, size_t size);
    Unused alloc_buffer_n;
    size_t (*get_alignment)(BufferType *);
    Unused get_max_size;
    size_t (*get_alloc_size)(BufferType *, const Tensor *);
    Unused get_alloc_size_n, is_host;
    void * device;
    void * context;
};

struct BufferInterface {  // ggml_backend_buffer_i
    void (*free_buffer)(Buffer *);
    void * (*get_base)(Buffer *);
    Unused init_tensor, memset_tensor;
    void (*set_tensor)(Buffer *, Tensor *, const void * data, size_t offset, size_t size);
    void (*get_tensor)(Buffer *, const Tensor *, void * data, size_t offset, size_t size);
    Unused set_tensor_2d, get_tensor_2d, cpy_tensor;
    void (*clear)(Buffer *, uint8_t value);
    Unused reset, set_tensor_n, get_tensor_n, cpy_tensor_n;
};

struct Buffer {  // ggml_backend_buffer
    BufferInterface iface;
    BufferType * buft;
    void * context;
    size_t size;
    int usage;
};

struct ComputeParams {  // ggml_compute_params
    int ith, nth;
    size_t wsize;
    void * wdata;
    void * threadpool;
    bool use_ref;
};

struct TypeTraits {  // ggml_type_traits
    const char * type_name;
    int64_t blck_size, blck_size_interleave;
    size_t type_size;
    bool is_quantized;
    void (*to_float)(const void * blocks, float * out, int64_t count);
    void (*from_float_ref)(const float * values, void * blocks, int64_t count);
};

struct TensorTraits {  // ggml::cpu::tensor_traits
    virtual ~TensorTraits() = default;
    virtual bool work_size(int threads, const Tensor * node, size_t & size) = 0;
    virtual bool compute_forward(ComputeParams * params, Tensor * node) = 0;
};

struct ExtraBufferType {  // ggml::cpu::extra_buffer_type
    virtual ~ExtraBufferType() = default;
    virtual bool supports_op(void * device, const Tensor * node) = 0;
    virtual TensorTraits * get_tensor_traits(const Tensor * node) = 0;
};

// ggml's functions, looked up when the plug-in attaches. They can't be linked, because a llama.cpp
// built with GGML_BACKEND_DL chooses its CPU library at run time.
struct Ggml {
    std::vector<BufferType *> & (*extra_buffer_types)();
    Buffer * (*buffer_init)(BufferType *, BufferInterface, void * context, size_t size);
    const TypeTraits * (*type_traits)(Type);
    void (*barrier)(void * threadpool);
    size_t (*nbytes)(const Tensor *);
    bool (*can_fuse)(const Graph *, const int * nodes, int count, const Op * ops,
                     const int * outputs, int output_count);
};

extern Ggml ggml;

}  // namespace simonlm
