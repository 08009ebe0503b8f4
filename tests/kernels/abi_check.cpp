// Exits with 0 only if kernels/ggml_abi.h agrees with the headers of the pinned llama.cpp.
#include <cstring>

#include "ggml-impl.h"
#include "ggml_abi.h"
#include "traits.h"

using namespace simonlm;

#define SAME_SIZE(ours, theirs) static_assert(sizeof(ours) == sizeof(theirs))
#define SAME_FIELD(ours, theirs, field)                            \
    static_assert(offsetof(ours, field) == offsetof(theirs, field)); \
    static_assert(sizeof(ours::field) == sizeof(theirs::field))

#define TYPE(name) static_assert(int(Type::name) == GGML_TYPE_##name)
TYPE(F32); TYPE(F16); TYPE(BF16); TYPE(Q4_0); TYPE(Q5_0); TYPE(Q8_0); TYPE(IQ4_NL); TYPE(MXFP4);
TYPE(Q3_K); TYPE(Q4_K); TYPE(Q5_K); TYPE(Q6_K); TYPE(IQ4_XS); TYPE(I32);

#define OP(name) static_assert(int(Op::name) == GGML_OP_##name)
OP(NONE); OP(MUL_MAT); OP(MUL_MAT_ID); OP(GET_ROWS); OP(FLASH_ATTN_EXT); OP(SSM_CONV);
OP(GATED_DELTA_NET); OP(MUL); OP(SET_ROWS); OP(ADD); OP(RMS_NORM); OP(SCALE); OP(RESHAPE);
OP(VIEW); OP(PERMUTE); OP(TRANSPOSE); OP(CUSTOM); OP(GLU);
static_assert(SWIGLU == GGML_GLU_OP_SWIGLU && MUST_COMPUTE == GGML_TENSOR_FLAG_COMPUTE);
static_assert(HADAMARD == GGML_HINT_SRC0_IS_HADAMARD);
static_assert(ALL_THREADS == GGML_N_TASKS_MAX);

#define TENSOR(field) SAME_FIELD(Tensor, ggml_tensor, field)
SAME_SIZE(Tensor, ggml_tensor);
TENSOR(type); TENSOR(buffer); TENSOR(ne); TENSOR(nb); TENSOR(op); TENSOR(op_params); TENSOR(src);
TENSOR(data); TENSOR(name); TENSOR(flags); TENSOR(extra);

SAME_SIZE(CustomOp, ggml_custom_op_params);
SAME_FIELD(CustomOp, ggml_custom_op_params, n_tasks);
SAME_SIZE(Graph, ggml_cgraph);
SAME_FIELD(Graph, ggml_cgraph, n_nodes);
SAME_FIELD(Graph, ggml_cgraph, nodes);
SAME_FIELD(Graph, ggml_cgraph, uid);
static_assert(offsetof(Backend, graph_compute) == offsetof(ggml_backend, iface.graph_compute));
static_assert(offsetof(Device, init_backend) == offsetof(ggml_backend_device, iface.init_backend));

#define BUFFER_TYPE(field) \
    static_assert(offsetof(BufferType, field) == offsetof(ggml_backend_buffer_type, iface.field))
SAME_SIZE(BufferType, ggml_backend_buffer_type);
BUFFER_TYPE(get_name); BUFFER_TYPE(alloc_buffer); BUFFER_TYPE(get_alignment);
BUFFER_TYPE(get_alloc_size);
SAME_FIELD(BufferType, ggml_backend_buffer_type, device);
SAME_FIELD(BufferType, ggml_backend_buffer_type, context);

#define INTERFACE(field) SAME_FIELD(BufferInterface, ggml_backend_buffer_i, field)
SAME_SIZE(BufferInterface, ggml_backend_buffer_i);
INTERFACE(free_buffer); INTERFACE(get_base); INTERFACE(set_tensor); INTERFACE(get_tensor);
INTERFACE(clear);

#define BUFFER(field) SAME_FIELD(Buffer, ggml_backend_buffer, field)
BUFFER(buft); BUFFER(context); BUFFER(size);

#define PARAMS(field) SAME_FIELD(ComputeParams, ggml_compute_params, field)
PARAMS(ith); PARAMS(nth); PARAMS(wsize); PARAMS(wdata); PARAMS(threadpool);

#define TRAITS(field) SAME_FIELD(TypeTraits, ggml_type_traits, field)
TRAITS(blck_size); TRAITS(type_size); TRAITS(to_float); TRAITS(from_float_ref);

// A pointer to a virtual function holds the function's place in its table.
template <class Ours, class Theirs>
bool same_slot(Ours ours, Theirs theirs) {
    return std::memcmp(&ours, &theirs, sizeof ours) == 0;
}

int main() {
    using Traits = ::ggml::cpu::tensor_traits;
    using Extra = ::ggml::cpu::extra_buffer_type;
    const bool same = same_slot(&TensorTraits::work_size, &Traits::work_size) &&
                      same_slot(&TensorTraits::compute_forward, &Traits::compute_forward) &&
                      same_slot(&ExtraBufferType::supports_op, &Extra::supports_op) &&
                      same_slot(&ExtraBufferType::get_tensor_traits, &Extra::get_tensor_traits);
    return same ? 0 : 1;
}
