"""The package as a whole, each time in a new process."""

import shutil
from pathlib import Path

import expertile as et
from processes import PACKAGE, python

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_import_loads_no_framework():
    loaded = python("-c", "import sys, expertile; print(*sys.modules)").split()
    assert not {"torch", "numpy", "jax", "ml_dtypes"} & set(loaded)


def test_numpy_alone_gets_scales_as_bytes():
    script = """
import sys
sys.modules["ml_dtypes"] = sys.modules["torch"] = sys.modules["jax"] = None
import numpy, expertile
weight = expertile.quantize(numpy.full((2, 16), 2688, "float32"))
print(weight.scales.dtype, weight.dequantize()[1, 15])
"""
    assert python("-c", script) == "uint8 2688.0\n"


def test_a_moved_copy_uses_its_own_libraries(tmp_path):
    moved = shutil.copytree(PACKAGE, tmp_path / "expertile")
    maps = python("-c", "import expertile; print(open('/proc/self/maps').read())", package=moved)
    libraries = {word for word in maps.split() if "libexpertile" in word or "libhwy" in word}
    assert {Path(library).parent for library in libraries} == {moved / "lib"}


def test_backends():
    cpu, *gpus = et.backends()
    assert (cpu.name, cpu.device, cpu.available) == ("cpu", "cpu", True)
    assert all(backend.detail for backend in (cpu, *gpus))
    assert et.default_device() == next((gpu.device for gpu in gpus if gpu.available), "cpu")


def test_example():
    output = python(EXAMPLES / "layer.py")
    assert f"y is torch.bfloat16 [2, 50, 256] on {et.default_device()}" in output
