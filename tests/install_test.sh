#!/usr/bin/env bash
# Installs the last commit in three ways, each into an empty environment outside the checkout, and
# runs a layer there. Each way builds the library.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH LD_LIBRARY_PATH

environment() {
  "${PYTHON:-python3}" -m venv "$1"
  "$1/bin/pip" install --quiet --no-compile "${@:2}"
}

runs_a_layer() {
  "$1/bin/expertile" run --shape 256,128,16,2 --tokens 4 | grep '^result *ok'
  "$1/bin/python" -I - "$2" <<'END'
import importlib, importlib.util, pathlib, sys
import expertile as et

assert importlib.util.find_spec("torch") is None
assert all((pathlib.Path(et.__file__).parent / name).exists() for name in ("py.typed", "_core.pyi"))
arrays = importlib.import_module(sys.argv[1])
ones = arrays.ones((2, 16, 16), "float32")
layer = et.MoE(ones[:, 0], et.Routing(1, renormalize=True), et.Experts(*[et.quantize(ones)] * 3))
y = layer(ones[0])
assert type(y) is type(ones) and abs(y / 4096 - 1).max() < 1e-5
print(f"{sys.prefix} runs a layer on arrays of {sys.argv[1]}")
END
}

git clone --quiet "$checkout" source
environment builder build
builder/bin/python -m build --sdist --wheel --outdir dist source >build.log

environment wheel "$(echo dist/*.whl)[cuda]" jax
runs_a_layer wheel numpy
runs_a_layer wheel jax.numpy
test -e wheel/lib/python*/site-packages/expertile/lib/../../nvidia/cu13/lib/libnvrtc.so.13

environment sdist dist/*.tar.gz numpy
runs_a_layer sdist numpy

environment git "git+file://$scratch/source" numpy
runs_a_layer git numpy
