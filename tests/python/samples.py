"""Weights and tokens for the tests. Random ones come from the CPU, so all devices get the same."""

from dataclasses import dataclass

import torch

import expertile as et
import reference

HIDDEN = 128
INTERMEDIATE = 64
DEEPSEEK_ROUTING = et.Routing(4, "sigmoid", renormalize=True, scale=2.5, groups=4, top_groups=2)


def normal(*shape, device="cpu", dtype=torch.bfloat16, deviation=1.0):
    return (torch.randn(shape) * deviation).to(device, dtype)


# `quantize` makes INT4 only in groups of 32.
WIDE_INT4 = {"int4_64": 64, "int4_128": 128}


def weight(count, rows, columns, device, encoding):
    """`encoding` is a format or a dtype. Outputs have about the size of inputs."""
    if encoding in ("mxfp4", "int4", "fp8"):
        return et.quantize(weight(count, rows, columns, device, torch.bfloat16), encoding)
    if encoding in WIDE_INT4:
        codes = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)
        scales = (0.5 + torch.rand(count, rows, columns // WIDE_INT4[encoding])) / 5 * columns**-0.5
        return et.QuantizedTensor(
            codes.to(device), scales.bfloat16().to(device), torch.ones(count).to(device), "int4"
        )
    if encoding != "nvfp4":
        return normal(count, rows, columns, device=device, dtype=encoding, deviation=columns**-0.5)
    codes = torch.randint(256, (count, rows, columns // 2), dtype=torch.uint8)
    scales = (32 + 400 * torch.rand(count, rows, columns // 16)).to(torch.float8_e4m3fn)
    global_scale = (0.5 + torch.rand(count)) / 750 * columns**-0.5
    return et.QuantizedTensor(codes.to(device), scales.to(device), global_scale.to(device))


def column_multiple(encoding):
    return {"nvfp4": 16, "mxfp4": 32, "int4": 32, "fp8": 16, **WIDE_INT4}.get(encoding, 1)


def projections(count, device="cpu", encoding="nvfp4", hidden=HIDDEN, intermediate=INTERMEDIATE):
    shapes = [(intermediate, hidden), (intermediate, hidden), (hidden, intermediate)]
    return tuple(weight(count, *shape, device, encoding) for shape in shapes)


def choices(tokens, count, top_k, device="cpu"):
    """Distinct ids for each token, and their weights."""
    ids = torch.rand(tokens, count).argsort(dim=-1)[:, :top_k].contiguous()
    return ids.to(device, torch.int32), torch.rand(tokens, top_k).to(device)


def map_arrays(convert, weight):
    if not isinstance(weight, et.QuantizedTensor):
        return convert(weight)
    parts = weight.codes, weight.scales, weight.global_scale
    return et.QuantizedTensor(*map(convert, parts), weight.format)


@dataclass
class Layer:
    """The parts of a layer in DeepSeek's style: groups, a bias and a shared expert."""

    router_weight: torch.Tensor
    router_bias: torch.Tensor
    routed: tuple
    shared: tuple

    @classmethod
    def random(cls, device="cpu", dtype=torch.bfloat16):
        return cls(
            router_weight=normal(16, HIDDEN, device=device, dtype=dtype, deviation=HIDDEN**-0.5),
            router_bias=normal(16, device=device, dtype=torch.float32, deviation=0.1),
            routed=projections(16, device),
            shared=projections(1, device, dtype, intermediate=96),
        )

    def build(self, convert=lambda array: array, **options):
        """The layer, from what `convert` makes of each array."""
        routed, shared = (
            et.Experts(*(map_arrays(convert, weight) for weight in weights), **options)
            for weights in (self.routed, self.shared)
        )
        router_weight, router_bias = convert(self.router_weight), convert(self.router_bias)
        return et.MoE(router_weight, DEEPSEEK_ROUTING, routed, shared, router_bias)

    def expected(self, x):
        return reference.moe(
            x, self.router_weight, DEEPSEEK_ROUTING, self.routed, self.shared, self.router_bias
        )


def exact_projections(device, down=(1, 2, 3, 4), up_scale=1.0, hidden=HIDDEN):
    """Of `exact_tokens`, expert e makes exactly 144 * down[e] in column 0.

    Each matrix is zero but for its first element: gate 4, up 1, and down as given.
    """

    def first_elements(firsts, rows, columns, global_scale=1.0):
        codes = torch.zeros(len(firsts), rows, columns // 2, dtype=torch.uint8)
        codes[:, 0, 0] = torch.tensor([reference.E2M1.tolist().index(first) for first in firsts])
        scales = torch.ones(len(firsts), rows, columns // 16).to(torch.float8_e4m3fn)
        return et.QuantizedTensor(codes.to(device), scales.to(device), global_scale)

    gate = first_elements([4] * len(down), HIDDEN, hidden)
    up = first_elements([1] * len(down), HIDDEN, hidden, up_scale)
    return gate, up, first_elements(down, hidden, HIDDEN)


def exact_experts(device, down=(1, 2, 3, 4), up_scale=1.0, hidden=HIDDEN, **options):
    return et.Experts(*exact_projections(device, down, up_scale, hidden), **options)


def exact_tokens(tokens, device):
    return first_column([6] * tokens, device)


def first_column(column, device):
    rows = torch.zeros(len(column), HIDDEN, dtype=torch.bfloat16)
    rows[:, 0] = torch.tensor(column)
    return rows.to(device)


def first_expert(tokens, device):
    """Ids and weights that send every token to expert 0 alone."""
    ids = torch.zeros(tokens, 1, dtype=torch.int32, device=device)
    return ids, torch.ones(tokens, 1, device=device)


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def spaced(tensor):
    return tensor.new_empty(*tensor.shape, 2)[..., 0].copy_(tensor)


def shifted(tensor):
    """Contiguous, but one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


# Each gives the same values in other memory.
LAYOUTS = [transposed, spaced, shifted]


def bytes_of(array):
    return array.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def delay():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(10**9)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
