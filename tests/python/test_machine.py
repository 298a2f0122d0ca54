"""A machine that lacks something, and a kernel cache under stress, leave the library usable."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

import expertile as et
from processes import PACKAGE, output_of, python, start

# The driver of an H100 that does nothing. Functions that are not here return success.
DRIVER = """
int cuInit(unsigned flags) { return GPUS > 0 ? 0 : 100; }
int cuGetErrorString(int error, const char** text) { *text = "no CUDA-capable device"; return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = GPUS; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? MAJOR : attribute == 76 ? 0 : attribute == 97 ? 232448 : 132;
  return 0;
}
"""

ASK_FOR_A_GPU = """
import numpy, expertile as et
ones = numpy.ones((1, 16, 16), "float16")
for attempt in range(2):
    try:
        et.Experts(ones, ones, ones, device="cuda")
    except et.DeviceError as error:
        assert str(error) == et.backends()[1].detail
        print(error)
assert et.default_device() == "cpu"
assert et.grouped_gemm(ones, ones)[0, 0, 0] == 16
"""


def stand_in_driver(folder, version=13000, gpus=1, major=9):
    """The environment in which the library finds that driver."""
    library = (PACKAGE / "lib" / "libexpertile.so").read_bytes()
    wanted = {name.decode() for name in re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", library)}
    if version < 12000:
        wanted = set()
    others = "".join(
        f"int {name}() {{ return 0; }}\n" for name in wanted if f"{name}(" not in DRIVER
    )
    values = [f"-DVERSION={version}", f"-DGPUS={gpus}", f"-DMAJOR={major}"]
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", *values, "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER + others, text=True, check=True)
    return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


def refusal(environment):
    first, second = python("-c", ASK_FOR_A_GPU, environment=environment).splitlines()
    assert first == second
    return first


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        ({"version": 11080}, "the NVIDIA driver supports CUDA 11.8, expected 12.0 or later"),
        ({"gpus": 0}, "no CUDA-capable device"),
        ({"major": 7}, "has compute capability 7.0, expected 8.0"),
    ],
)
def test_an_unfit_driver_or_gpu(tmp_path, driver, message):
    assert message in refusal(stand_in_driver(tmp_path, **driver))


def test_a_damaged_driver(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("")
    assert "no NVIDIA driver was found" in refusal({"LD_LIBRARY_PATH": tmp_path})


def test_a_missing_nvrtc(tmp_path):
    """CUDA 13's NVRTC, which the other tests use, is of no use to this driver."""
    environment = stand_in_driver(tmp_path, version=12040)
    script = "import expertile; print(expertile.backends()[1].available)"
    if python("-c", script, environment=environment) == "True\n":
        pytest.skip("this machine has the NVRTC of CUDA 12")
    assert "pip install nvidia-cuda-nvrtc-cu12" in refusal(environment)


def test_hidden_gpus(cuda):
    assert "no CUDA-capable device" in refusal({"CUDA_VISIBLE_DEVICES": ""})


def test_running_out_of_memory(device):
    """Zero strides make arrays of half a terabyte that take no room."""
    small = torch.ones(2, 64, 64, dtype=torch.bfloat16, device=device)
    huge = small[:1, :1].expand(1024, 2**22, 64)
    with pytest.raises(MemoryError if device == "cpu" else et.DeviceError, match="alloc"):
        et.pack(huge)
    with pytest.raises(MemoryError if device == "cpu" else torch.OutOfMemoryError):
        et.grouped_gemm(huge, small[:1].expand(1024, 64, 64))
    assert (et.grouped_gemm(small, et.pack(small)) == 64).all()


RUN_KERNELS = """
import sys, torch, expertile as et, records, samples
device = sys.argv[1]
x = samples.exact_tokens(1, device)
print(records.tile_kernel(device).run(x)[0].item(), flush=True)
print(et.quantize(x).dequantize()[0, 0].round().item())
if "layer" in sys.argv:
    print(samples.exact_experts(device)(x, *samples.first_expert(1, device))[0, 0].item())
"""


def test_processes_race_for_an_empty_cache_and_one_is_killed(cuda, tmp_path):
    def racer():
        return start("-c", RUN_KERNELS, cuda, environment={"EXPERTILE_CACHE_DIR": tmp_path})

    victim, *others = (racer() for _ in range(8))
    victim.stdout.readline()  # Its next kernels are now being compiled.
    victim.kill()
    victim.communicate()
    assert [output_of(other) for other in others] == ["384\n6.0\n"] * 7

    sizes = {entry: entry.stat().st_size for entry in tmp_path.iterdir() if not entry.suffix}
    for entry, size in sizes.items():
        os.truncate(entry, size // 2)
    assert output_of(racer()) == "384\n6.0\n"
    assert {entry: entry.stat().st_size for entry in sizes} == sizes


NOBODY = 65534
# Root may write anywhere, and Python may be installed where only root can read.
GIVE_UP_ROOT = f"""
import os, torch, expertile, records
if os.getuid() == 0:
    os.setgid({NOBODY}), os.setuid({NOBODY})
"""


@pytest.mark.parametrize("has_home", [True, False])
def test_a_read_only_package_and_home(device, has_home):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        package = shutil.copytree(PACKAGE, folder / "expertile")
        subprocess.run(["chmod", "-R", "a+rX,a-w", folder], check=True)
        environment = dict.fromkeys(["EXPERTILE_CACHE_DIR", "XDG_CACHE_HOME"])
        environment["HOME"] = folder if has_home else None
        script = GIVE_UP_ROOT + RUN_KERNELS
        output = python("-Bc", script, device, "layer", package=package, environment=environment)
        assert output == "384\n6.0\n144.0\n"
        assert list(folder.iterdir()) == [package]
