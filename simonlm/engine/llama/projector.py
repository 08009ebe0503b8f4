"""The `Projector` protocol on llama.cpp's mtmd: the tokens of an image or a recording."""

import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from pathlib import Path
from typing import Any

import numpy as np

from simonlm.capabilities import NoHearing
from simonlm.engine.cancellation import is_cancelled, raise_if_cancelled
from simonlm.engine.fair_lock import FairLock
from simonlm.engine.images import ChunkLayout, Embeddings, ImageChunk, Size, TokenisedImage
from simonlm.engine.llama.devices import Gpu
from simonlm.engine.llama.header import open_header
from simonlm.engine.llama.library import binding, last_error, mtmd_binding
from simonlm.engine.memory_plan import MAX_BATCH_TOKENS
from simonlm.errors import BadRequest, ModelError, NoVision

TEXT_CHUNK, AUDIO_CHUNK = 0, 2  # mtmd_input_chunk_type
NULL_TOKEN = -1  # LLAMA_TOKEN_NULL
DEFAULT_MAX_EDGE = 4096
MAX_EDGES = {"idefics3": 2048}
"""SmolVLM was trained on at most four tiles a side, and has a token for each place in that grid."""
UPSCALING_KEYS = {"idefics3": "clip.vision.preproc_image_size"}
"""With this key, mtmd scales every image to that many pixels, and has no parameter against it."""
UNMIXED_ARCHITECTURES = ("cogvlm", "deepseek4", "deepseek41", "inkling2", "inkling2_loop", "limite")
"""These can't take tokens and embeddings in one batch (`llm_arch_supports_mixed_batch`)."""
NODES_BETWEEN_CHECKS = 4
MIN_TURN_SECONDS, MAX_TURN_SECONDS = 0.05, 0.3
"""Within these bounds, the encoder keeps the cores for as long as the last step had them."""

MIN_AUDIO_SAMPLES = 4096
"""A shorter recording is padded with silence, since mtmd can abort on one with no whole frame."""

Shape = Size | int
"""An image's size, or the number of a recording's samples."""
Layout = list[list[int] | ChunkLayout]
"""An image's text tokens and chunks, in order."""


class MtmdProjector:
    def __init__(
        self,
        path: Path,
        model: Any,
        architecture: str,
        threads: int,
        gpu: Gpu | None,
        cores: FairLock | None,
    ) -> None:
        """`cores` is the engine's lock, if both run on the CPU. It is passed back and forth."""
        self._mtmd = mtmd = mtmd_binding()
        self._width = binding().llama_model_n_embd_inp(model)
        self._mixes = architecture not in UNMIXED_ARCHITECTURES
        self._path, self._cores = path, cores
        self._nodes, self._turn_ends_at = 0, 0.0
        self._preprocessed: tuple[str, _Chunks] | None = None
        self._layout = functools.lru_cache(1024)(self._read_layout)
        with open_header(path) as header:
            kind = header.text("clip.projector_type") or header.text("clip.vision.projector_type")
            upscales = kind in UPSCALING_KEYS and header.numbers(UPSCALING_KEYS[kind])
        stat = path.stat()
        self._identity = str(path.absolute()), stat.st_size, stat.st_mtime_ns
        self.max_edge = MAX_EDGES.get(kind, DEFAULT_MAX_EDGE)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.device = bool(gpu), gpu and gpu.handle
        params.n_threads = threads
        params.print_timings = params.warmup = False
        if not gpu:  # On a GPU the callback would stall the graph, which is quick anyway.
            self._callback = binding().ggml_backend_sched_eval_callback(self._after_node)
            params.cb_eval = self._callback
        with _without_upscaling(path, kind) if upscales else nullcontext(path) as file:
            self._handle = mtmd.mtmd_init_from_file(os.fsencode(file), model, params)
        if not self._handle:
            raise ModelError(f"llama.cpp can't load {path} ({last_error()}); set another `mmproj`")
        self.has_vision = bool(mtmd.mtmd_support_vision(self._handle))
        self.sample_rate = max(0, mtmd.mtmd_get_audio_sample_rate(self._handle))
        if not (self.has_vision or self.sample_rate):
            self.close()
            raise ModelError(f"{path} has no vision or audio encoder; set another `mmproj`")

    def close(self) -> None:
        self._mtmd.mtmd_free(self._handle)

    def count_rows(self, size: Size) -> int:
        return sum(part.rows for part in self._layout(size) if isinstance(part, ChunkLayout))

    def can_decode(self, size: Size) -> bool:
        chunks = (part for part in self._layout(size) if isinstance(part, ChunkLayout))
        return all(chunk.causal or chunk.rows <= MAX_BATCH_TOKENS for chunk in chunks)

    def tokenise(self, source: str, size: Size, pixels: Callable[[], bytes]) -> TokenisedImage:
        if not self.can_decode(size):  # llama.cpp would abort.
            raise NoVision(f"this model needs over {MAX_BATCH_TOKENS} image tokens in one step")
        return self._tokenise(source, size, pixels)

    def tokenise_audio(
        self, source: str, length: int, samples: Callable[[], bytes]
    ) -> TokenisedImage:
        length = max(length, MIN_AUDIO_SAMPLES)

        def floats() -> bytes:
            values = np.frombuffer(samples().ljust(2 * length, b"\0"), "<i2", length)
            return bytes((values / np.float32(2**15)).data)

        return self._tokenise(source, length, floats)

    def _tokenise(self, source: str, shape: Shape, data: Callable[[], bytes]) -> TokenisedImage:
        image, name = TokenisedImage([], []), ascii((self._identity, source, shape))
        for index, part in enumerate(self._layout(shape)):
            if isinstance(part, list):
                image.tokens.extend(part)
                continue
            key = int.from_bytes(hashlib.sha256(f"{name}{index}".encode()).digest()[:16])
            encode = functools.partial(self._encode, name, shape, data, index)
            image.chunks.append(chunk := ImageChunk(key, part, encode))
            image.tokens.extend(chunk.tokens)
        return image

    def _read_layout(self, shape: Shape) -> Layout:
        mtmd, chunks = self._mtmd, _Chunks(self._handle, shape, None)
        layout: Layout = []
        for chunk in chunks.all:
            if mtmd.mtmd_input_chunk_get_type(chunk) == TEXT_CHUNK:
                count = ctypes.c_size_t()
                tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
                if NULL_TOKEN in (markers := tokens[: count.value]):  # llama.cpp can't decode it.
                    raise ModelError(
                        f"{self._path} needs tokens that this model's vocabulary lacks; "
                        "set the `mmproj` that was published with the model"
                    )
                layout.append(markers)
                continue
            causal = not mtmd.mtmd_decode_use_non_causal(self._handle, chunk)
            offsets = _positions(chunk, 0)
            layout.append(
                ChunkLayout(
                    rows=len(offsets),
                    n_positions=mtmd.mtmd_input_chunk_get_n_pos(chunk),
                    offsets=offsets,
                    moves=_positions(chunk, 1) - offsets,
                    causal=causal,
                    shares_batch=causal and self._mixes,
                )
            )
        return layout

    def _encode(self, name: str, shape: Shape, data: Callable[[], bytes], index: int) -> Embeddings:
        """Only one thread at a time may encode."""
        # An image's tiles are encoded one after another, so its preprocessed pixels are kept.
        if not self._preprocessed or self._preprocessed[0] != name:
            self._preprocessed = name, _Chunks(self._handle, shape, data())
        chunk = self._preprocessed[1].all[index]
        # OpenMP keeps a thread's team until that thread ends, and spins less at each barrier
        # while it has more threads than cores. So the encoder's thread is short-lived.
        with ThreadPoolExecutor(1, "encoder") as thread:
            status = thread.submit(copy_context().run, self._run_encoder, chunk).result()
        if is_cancelled():  # mtmd keeps a recording's spectrogram, even if it was left unfinished.
            self._preprocessed = None
        raise_if_cancelled()
        if status:
            raise ModelError(f"the encoder failed ({last_error()}); free some memory")
        shape = self._mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
        return np.ctypeslib.as_array(self._mtmd.mtmd_get_output_embd(self._handle), shape).copy()

    def _run_encoder(self, chunk: Any) -> int:
        with self._cores or nullcontext():
            self._turn_ends_at = time.monotonic() + MIN_TURN_SECONDS
            return int(self._mtmd.mtmd_encode_chunk(self._handle, chunk))

    def _after_node(self, node: int, asking: bool, user_data: int) -> bool:
        """ggml asks whether to stop after each node. At a stop, False abandons the graph."""
        if asking:
            self._nodes += 1
            return self._nodes % NODES_BETWEEN_CHECKS == 0
        if self._cores and time.monotonic() > self._turn_ends_at:
            began = time.monotonic()
            self._cores.let_others_run()
            turn = min(max(time.monotonic() - began, MIN_TURN_SECONDS), MAX_TURN_SECONDS)
            self._turn_ends_at = time.monotonic() + turn
        return not is_cancelled()


class _Chunks:
    """mtmd's chunks of an image or a recording. Without data, they can only be measured."""

    def __init__(self, context: Any, shape: Shape, data: bytes | None) -> None:
        mtmd = mtmd_binding()
        handle = mtmd.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd.mtmd_input_chunks_free, handle)
        if isinstance(shape, int):
            samples = ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_float))
            bitmap = mtmd.mtmd_bitmap_init_from_audio(shape, samples)
        else:
            pixels = ctypes.cast(ctypes.c_char_p(data), ctypes.POINTER(ctypes.c_uint8))
            bitmap = mtmd.mtmd_bitmap_init(*shape, pixels)
        part = ctypes.pointer(mtmd.mtmd_input_part(bitmap=bitmap))
        status = mtmd.mtmd_tokenize_from_parts(context, handle, ctypes.pointer(part), 1, False)
        mtmd.mtmd_bitmap_free(bitmap)
        if status and isinstance(shape, int):
            raise NoHearing(f"the model can't take this audio ({last_error()})")
        if status:
            raise BadRequest(f"the model can't take its shape ({last_error()}); crop it")
        count = mtmd.mtmd_input_chunks_size(handle)
        self.all = [mtmd.mtmd_input_chunks_get(handle, index) for index in range(count)]


def _positions(chunk: Any, start: int) -> Any:
    """Each row's positions, in the order that a batch takes them."""
    mtmd = mtmd_binding()
    rows = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
    if mtmd.mtmd_input_chunk_get_type(chunk) == AUDIO_CHUNK:
        return np.arange(start, start + rows, dtype=np.int32).repeat(4).reshape(rows, 4)
    positions = (mtmd.mtmd_decoder_pos * rows)()
    image = mtmd.mtmd_input_chunk_get_tokens_image(chunk)
    mtmd.mtmd_helper_image_get_decoder_pos(image, start, positions)
    t, x, y, z = np.frombuffer(positions, np.int32).reshape(rows, 4).T
    return np.stack([t, y, x, z], axis=1)


@contextmanager
def _without_upscaling(path: Path, kind: str) -> Iterator[Path]:
    """Yield a temporary copy of the mmproj, in which its `UPSCALING_KEYS` key is 0."""
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copyfile(path, Path(folder, path.name)))
        field = gguf.GGUFReader(copy, "r+").fields[UPSCALING_KEYS[kind]]
        field.parts[field.data[0]][0] = 0
        yield copy
