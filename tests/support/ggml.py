"""Running ggml operations and small graphs, with our kernels or with ggml's own."""

import ctypes
import math
from contextlib import ExitStack, contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from itertools import takewhile

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from simonlm.engine.llama import kernels
from simonlm.engine.llama.library import c_function
from simonlm.engine.options import EngineOptions

PLAIN_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32"}
F16_OFFSETS = {
    **{kind: [0] for kind in ("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS")},
    **{"MXFP4": [], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]},
}
"""Where a block of each type has an F16 factor. Any bits are valid in the rest of it."""
FLOAT_TYPES = "F32", "F16", "BF16"
"""Our kernels multiply these without repacking them."""


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments, returns=c_void_p):
    """Call `ggml_<name>`. Plain integers are passed as C ints, and floats as C floats."""
    plain = {int: c_int, float: c_float, bytes: c_char_p}
    values = [plain[type(a)](a) if type(a) in plain else a for a in arguments]
    result = c_function(f"ggml_{name}", returns, *map(type, values))(*values)
    return c_void_p(result) if returns is c_void_p else result


class Graph:
    """Each tensor gets an allocation of its own, so that AddressSanitizer sees its bounds."""

    def __init__(self, isa, threads, cleanup):
        self._threads, self._cleanup = threads, cleanup
        kernels.select(EngineOptions(tune_kernels=bool(isa), kernel_isa=isa), threads)
        self._device = call("backend_dev_by_type", kernels.CPU_DEVICE)
        self._plain = call("backend_cpu_buffer_type")
        self._for_weights = self._extra_buffer_type(isa) if isa else self._plain
        self._context = self._new_context()

    def tensor(self, array, quantised_to=None):
        """ggml lists dimensions in the reverse of numpy's order."""
        if quantised_to:
            blocks = quants.quantize(array.astype(np.float32), GGMLQuantizationType[quantised_to])
            return self._new(quantised_to, array.shape, blocks, self._plain)
        return self._new(PLAIN_TYPES[array.dtype.name], array.shape, array, self._plain)

    def weights(self, type_name, shape, blocks, repacker=None):
        """`repacker` names another buffer type than that of our kernels, such as ggml's REPACK."""
        if type_name in FLOAT_TYPES:
            return self._new(type_name, shape, blocks, self._plain)
        buffer_type = self._extra_buffer_type(repacker) if repacker else self._for_weights
        return self._new(type_name, shape, blocks, buffer_type)

    def op(self, name, *arguments):
        return call(name, self._context, *arguments)

    def read(self, tensor, dtype):
        array = np.empty(call("nbytes", tensor, returns=c_size_t), np.uint8)
        call("backend_tensor_get", tensor, *_span(array))
        return array.view(dtype)

    def compute(self, node):
        self.prepare(node)()
        return self.read(node, np.float32)

    def prepare(self, node):
        """Return a function that computes the node."""
        self._allocate(self._context, self._plain)
        assert call("backend_dev_supports_op", self._device, node, returns=c_bool)
        call("backend_tensor_set", node, *_span(np.full_like(self.read(node, np.float32), np.nan)))
        graph = self.op("new_graph")
        call("build_forward_expand", graph, node)
        return self._runner(graph)

    def compute_in_shared_memory(self, *outputs):
        """Compute a graph as llama.cpp does, in which a tensor takes the memory of a spent one."""
        graph = self.op("new_graph")
        for output in outputs:
            call("set_output", output)
            call("build_forward_expand", graph, output)
        allocator = call("gallocr_new", self._plain)
        self._cleanup.callback(call, "gallocr_free", allocator)
        assert call("gallocr_alloc_graph", allocator, graph, returns=c_bool)
        self._runner(graph)()
        return np.concatenate([self.read(output, np.float32) for output in outputs])

    def _runner(self, graph):
        backend = call("backend_dev_init", self._device, c_void_p())
        self._cleanup.callback(call, "backend_free", backend)
        call("backend_cpu_set_n_threads", backend, self._threads)

        def run():
            assert call("backend_graph_compute", backend, graph, returns=c_int) == 0

        return run

    def _new(self, type_name, shape, array, buffer_type):
        context = self._new_context()
        sizes = map(c_int64, [*reversed(shape), 1, 1, 1][:4])
        tensor = call("new_tensor_4d", context, GGMLQuantizationType[type_name].value, *sizes)
        call("set_name", tensor, b"token_embd.weight")
        self._allocate(context, buffer_type)
        call("backend_tensor_set", tensor, *_span(array := np.ascontiguousarray(array)))
        return tensor

    def _new_context(self):
        context = call("init", InitParams(2**18, None, True))
        self._cleanup.callback(call, "free", context)
        return context

    def _allocate(self, context, buffer_type):
        buffer = call("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self._cleanup.callback(call, "backend_buffer_free", buffer)

    def _extra_buffer_type(self, name):
        backend = call("backend_dev_backend_reg", self._device)
        address = call("backend_reg_get_proc_address", backend, b"ggml_backend_dev_get_extra_bufts")
        listed = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address.value)(self._device)
        for each in map(c_void_p, takewhile(bool, listed)):
            if call("backend_buft_name", each, returns=c_char_p) == f"CPU_{name}".encode():
                return each
        raise LookupError(name)


@contextmanager
def graph(isa, threads):
    """`isa` is the instruction set of our kernels, or None for ggml's."""
    with ExitStack() as cleanup:
        yield Graph(isa, threads, cleanup)


def compute(build, isa, threads):
    with graph(isa, threads) as g:
        return g.compute(build(g))


def random_blocks(rng, kind, shape, fill=None):
    if kind in FLOAT_TYPES:
        return quants.quantize(rng.standard_normal(shape, np.float32), GGMLQuantizationType[kind])
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (math.prod(shape) // weights, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset in F16_OFFSETS[kind]:
        factors = rng.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16)
        blocks[:, offset : offset + 2] = factors.view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(116, 122, len(blocks))  # The exponent of a block's scale.
    return blocks


def _span(array):
    return array.ctypes.data_as(c_void_p), c_size_t(0), c_size_t(array.nbytes)
