"""Reading maps that the real C++ libraries have built."""

import ctypes
import shutil
import subprocess

import pytest

from simonlm.engine.llama.std_map import LIBCXX, NATIVE, StdMap

SOURCE = """
#include <map>
using std::size_t;
struct Sizes { size_t first, second; };
std::map<void *, Sizes> build(size_t count) {
    std::map<void *, Sizes> map;
    for (size_t n = 1; n <= count; n++) map[(void *) n] = {2 * n, 3 * n};
    return map;
}
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("compiler", "layout"), [(["c++"], NATIVE), (["clang++", "-stdlib=libc++"], LIBCXX)]
)
def test_every_entry_of_a_map_is_read(tmp_path, compiler, layout):
    command = [*compiler, "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "map.so"]
    if not shutil.which(compiler[0]) or subprocess.run(command, input=b"#include <map>").returncode:
        pytest.skip(f"`{' '.join(compiler)}` doesn't work here")
    subprocess.run(command, input=SOURCE, text=True, check=True)
    build = ctypes.CDLL(tmp_path / "map.so")["_Z5buildm"]
    build.restype, build.argtypes = StdMap, [ctypes.c_size_t]
    for count in (0, 1, 2, 20):
        expected = [[n, 2 * n, 3 * n] for n in range(1, count + 1)]
        assert sorted(build(count).items(2, layout)) == expected
