"""What a GGUF's header says, read by ggml without loading the weights."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from simonlm.engine.llama.library import complaint, unbound
from simonlm.engine.sizing import KV_BITS, KvType, Shape
from simonlm.errors import ModelError

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
ARRAY, STRING = 9, 8  # gguf_type
INTEGERS = {2: ctypes.c_uint16, 4: ctypes.c_uint32, 5: ctypes.c_int32, 10: ctypes.c_uint64}


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


def parts(name: str) -> list[str]:
    """All the files of a split GGUF, given the name of any one; else just that name."""
    if not (split := SPLIT.search(name)):
        return [name]
    stem, count = name[: split.start()], int(split[2])
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)] or [name]


def check(path: Path) -> None:
    """Raise unless this one file is a whole GGUF."""
    with _opened(path):
        pass


def read_shape(path: Path, kv_type: KvType = "f16") -> Shape:
    files = [Path(name) for name in parts(str(path))]
    for later in files[1:]:
        check(later)
    with _opened(files[0]) as header:
        architecture = header.text("general.architecture")

        def number(key: str, default: int = 0) -> int:
            values = header.numbers(f"{architecture}.{key}")  # one, or one for each layer
            return -(-sum(values) // len(values)) if values else default

        layers, heads = number("block_count"), number("attention.head_count")
        head_size = number("embedding_length") // max(heads, 1)
        width = number("attention.key_length", head_size)
        width += number("attention.value_length", head_size)
        attending = layers // max(number("full_attention_interval"), 1)
        values = attending * number("attention.head_count_kv", heads) * width
        return Shape(
            weight_bytes=sum(file.stat().st_size for file in files),
            layers=layers,
            window=number("context_length") or 4096,
            kv_bytes_per_token=int(values * KV_BITS[kv_type] / 8),
            embeds=bool(number("pooling_type")) or "bert" in architecture,
        )


def tensor_offsets(path: Path) -> dict[bytes, int]:
    """Where each tensor of this one file begins, by name, counted from the first."""
    with _opened(path) as header:
        return header.offsets()


class _Header:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def text(self, key: str) -> str:
        index = self._find(key)
        if index < 0 or self._get("kv_type", c_int, index) != STRING:
            return ""
        return str(self._get("val_str", c_char_p, index).decode(errors="replace"))

    def numbers(self, key: str) -> list[int]:
        if (index := self._find(key)) < 0:
            return []
        kind = self._get("kv_type", c_int, index)
        many = kind == ARRAY
        if not (ctype := INTEGERS.get(self._get("arr_type", c_int, index) if many else kind)):
            return []
        address = self._get("arr_data" if many else "val_data", c_void_p, index)
        count = self._get("arr_n", c_size_t, index) if many else 1
        return list((ctype * count).from_address(address)) if count else []

    def offsets(self) -> dict[bytes, int]:
        return {
            self._get("tensor_name", c_char_p, index): self._get("tensor_offset", c_size_t, index)
            for index in range(self._get("n_tensors", c_int64))
        }

    def expected_size(self) -> int:
        if (last := self._get("n_tensors", c_int64) - 1) < 0:
            return 0
        start = self._get("data_offset", c_size_t) + self._get("tensor_offset", c_size_t, last)
        return int(start + self._get("tensor_size", c_size_t, last))

    def _find(self, key: str) -> int:
        find = unbound("gguf_find_key", c_int64, c_void_p, c_char_p)
        return int(find(self._handle, key.encode()))

    def _get(self, what: str, returns: Any, *index: int) -> Any:
        getter = unbound(f"gguf_get_{what}", returns, c_void_p, *[c_int64] * len(index))
        return getter(self._handle, *index)


@contextmanager
def _opened(path: Path) -> Iterator[_Header]:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}; check the path") from None
    if magic != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file; name a GGUF or a folder of safetensors")
    read = unbound("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
    if not (handle := read(os.fsencode(path), _InitParams(no_alloc=True))):
        raise ModelError(f"{path} is truncated or damaged ({complaint()}); download it again")
    try:
        header = _Header(handle)
        if (size := path.stat().st_size) < (expected := header.expected_size()):
            raise ModelError(
                f"{path} is truncated: it has {size:,} of {expected:,} bytes; download it again"
            )
        yield header
    finally:
        unbound("gguf_free", None, c_void_p)(handle)
