"""The layer on ggml, llama.cpp's tensor library, with its own 4-bit formats.

ggml rounds tokens to 8 bits, and quantises the weights again, so its results are the less exact.
"""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FLOAT32 = 0
# The number of each type, and whether llama.cpp repacks such experts for x86.
TYPES = {"q4_0": (2, True), "nvfp4": (40, False)}


class ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """Calls `ggml_NAME` with arguments that are handles, integers or C types."""

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.cpu = self.backend_cpu_init()

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = c_void_p
        return lambda *args: function(*(c_int64(a) if isinstance(a, int) else a for a in args))

    def context(self) -> int:
        return self.init(ContextOptions(1 << 20, None, True))

    def repacking_buffer_type(self) -> int:
        name = c_char_p(b"ggml_backend_dev_get_extra_bufts")
        address = self.backend_reg_get_proc_address(self.backend_cpu_reg(), name)
        types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(None)
        return next(
            t for t in types if ctypes.string_at(self.backend_buft_name(t)) == b"CPU_REPACK"
        )

    def weight(self, values: Tensor, number: int = FLOAT32, repack: bool = False) -> int:
        context = self.context()
        shape = (c_int64 * values.ndim)(*reversed(values.shape))
        tensor = self.new_tensor(context, c_int(number), values.ndim, shape)
        where = self.repacking_buffer_type() if repack else self.backend_cpu_buffer_type()
        self.backend_alloc_ctx_tensors_from_buft(context, where)
        values = values.float().contiguous().flatten(end_dim=-2)
        stored = torch.empty(self.nbytes(tensor), dtype=torch.uint8)
        self.quantize_chunk(number, values.data_ptr(), stored.data_ptr(), 0, *values.shape, None)
        self.backend_tensor_set(tensor, stored.data_ptr(), 0, len(stored))
        return tensor


class GgmlLayer:
    def __init__(
        self, ggml: Ggml, kind: str, router: Tensor, top_k: int, gate_up: Tensor, down: Tensor
    ) -> None:
        self.ggml = ggml
        self.top_k = top_k
        self.experts, self.hidden = router.shape
        self.router = ggml.weight(router)
        self.gate_up = ggml.weight(gate_up, *TYPES[kind])
        self.down = ggml.weight(down, *TYPES[kind])
        self.graph = cache(self.build_graph)

    def build_graph(self, tokens: int) -> tuple[int, int, int]:
        """The graph, its input and its output."""
        g, c = self.ggml, self.ggml.context()
        x = g.new_tensor_2d(c, FLOAT32, self.hidden, tokens)
        logits = g.mul_mat(c, self.router, x)
        ids = g.argsort_top_k(c, logits, self.top_k)
        chosen = g.get_rows(c, g.reshape_3d(c, logits, 1, self.experts, tokens), ids)
        weights = g.soft_max(c, g.reshape_2d(c, chosen, self.top_k, tokens))
        rows = g.mul_mat_id(c, self.gate_up, g.reshape_3d(c, x, self.hidden, 1, tokens), ids)
        rows = g.mul_mat_id(c, self.down, g.swiglu(c, rows), ids)
        rows = g.mul(c, rows, g.reshape_3d(c, weights, 1, self.top_k, tokens))
        row_bytes = 4 * self.hidden
        y, *others = (
            g.view_2d(c, rows, self.hidden, tokens, self.top_k * row_bytes, choice * row_bytes)
            for choice in range(self.top_k)
        )
        for other in others:
            y = g.add(c, y, other)
        graph = g.new_graph(c)
        g.build_forward_expand(graph, y)
        g.backend_alloc_ctx_tensors(c, g.cpu)
        return graph, x, y

    def __call__(self, x: Tensor) -> Tensor:
        graph, x_tensor, y_tensor = self.graph(len(x))
        rows = x.to(torch.float32, copy=True)
        self.ggml.backend_tensor_set(x_tensor, rows.data_ptr(), 0, rows.nbytes)
        self.ggml.backend_cpu_set_n_threads(self.ggml.cpu, torch.get_num_threads())
        self.ggml.backend_graph_compute(self.ggml.cpu, graph)
        self.ggml.backend_tensor_get(y_tensor, rows.data_ptr(), 0, rows.nbytes)
        return rows
