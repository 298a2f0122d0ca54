"""Seeded random layers and grouped GEMMs, each checked in full against float64.

A family fixes what kernels are compiled for: types, a layer's widths, its routing. A seed decides
the rest. Arrays are made, and the reference is computed, on PyTorch's default device.
"""

import math
import random
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch

import expertile as et
import reference
import samples
from samples import normal

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CASES_OF_A_SEED = 5
NEAR_TIE = 1e-5  # Float32 may rightly rank scores that are this close the other way.


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(self.getrandbits(32))
        self.device = torch.get_default_device()
        self.on_cpu = self.device.type == "cpu"

    def size(self, most, most_on_cpu, multiple=1):
        """Every octave is as likely as any other."""
        most = (most_on_cpu if self.on_cpu else most) // multiple
        return int((most + 1) ** self.random()) * multiple

    def normal(self, *shape, dtype, deviation=1.0):
        return normal(*shape, device=self.device, dtype=dtype, deviation=deviation)

    def weight(self, count, rows, columns, encoding):
        return samples.weight(count, rows, columns, self.device, encoding)

    def layout(self, array):
        return self.choice(samples.LAYOUTS)(array) if self.random() < 0.15 else array


def worst(errors, bounds):
    """The largest error, in units of its bound. NaN counts as infinite."""
    ratios = torch.where(errors == 0, 0, errors / bounds).nan_to_num(math.inf)
    return ratios.max() if ratios.numel() else ratios.new_zeros(())


@dataclass
class Layers:
    """The cases of a seed are five batches for one layer, or for its experts alone."""

    encoding: object
    hidden: int
    widths: tuple
    routing: et.Routing | None = None
    routed: int = 0
    """The count of experts that `routing` is for."""
    biased: bool = False
    options: dict = field(default_factory=dict)
    activation: object = reference.swiglu
    tolerance: dict = field(default_factory=reference.TOLERANCE.copy)
    backend: str = ""

    def runs_on(self, device):
        return device != "cpu" or not (self.backend or "activations" in self.options)

    def check(self, seed):
        """The worst error in units of its bound, and the count of rows."""
        draw = Draw(seed)
        dtypes = [BF16, FP16] if isinstance(self.encoding, str) else [self.encoding]
        dtype = draw.choice(dtypes + [FP32] * draw.on_cpu)
        sizes = [draw.size(8192, 200) for _ in range(CASES_OF_A_SEED)]
        x = draw.normal(sum(sizes), self.width(draw, [self.hidden]), dtype=dtype)
        run = self.layer if self.routing and draw.random() < 0.5 else self.experts
        y, expected = run(draw, x, sizes)
        errors = (y.double() - expected).norm(dim=-1)
        return worst(errors, self.tolerance[dtype] * expected.norm(dim=-1)), len(x)

    def width(self, draw, compiled):
        """The CPU compiles nothing, so it gets any width."""
        step = samples.column_multiple(self.encoding)
        return max(64, step) + draw.size(0, 160, step) if draw.on_cpu else draw.choice(compiled)

    def build(self, draw, count, hidden):
        """Experts, and their reference."""
        width = self.width(draw, self.widths)
        matrices = samples.projections(count, draw.device, self.encoding, hidden, width)
        rows = {"gate_bias": width, "up_bias": width, "down_bias": hidden}
        biases = {
            name: draw.normal(count, size, dtype=FP32, deviation=0.2)
            for name, size in rows.items()
            if self.biased
        }
        invariant = draw.random() < 0.2
        return (
            et.Experts(*matrices, batch_invariant=invariant, **self.options, **biases),
            lambda *inputs: reference.experts(matrices, *inputs, self.activation, **biases),
        )

    def experts(self, draw, x, sizes):
        """Ids may crowd a few experts, repeat, or lie outside the range."""
        count, top_k = draw.size(max(64, self.routed), 12), draw.size(16, 4)
        experts, exact = self.build(draw, count, x.shape[1])
        ids = (torch.rand(len(x), top_k) ** draw.choice([1, 1, 4]) * count).long()
        if draw.random() < 0.3:
            ids = 2 * ids - count // 2
        ids = ids.to(draw.choice([torch.int32, torch.int64]))
        weights = (0.1 + torch.rand(len(x), top_k)).to(draw.choice([FP32, x.dtype]))
        batches = zip(*(each.split(sizes) for each in (x, ids, weights)), strict=True)
        y = torch.cat([experts(*map(draw.layout, batch)) for batch in batches])
        return y, exact(x, ids, weights)

    def layer(self, draw, x, sizes):
        hidden = x.shape[1]
        experts, exact = self.build(draw, self.routed, hidden)
        shared, exact_shared = self.build(draw, 1, hidden) if draw.random() < 0.6 else (None, None)
        router_dtype = draw.choice([x.dtype, FP32])
        router = draw.normal(self.routed, hidden, dtype=router_dtype, deviation=hidden**-0.5)
        bias = None
        if self.routing.score != "softmax":
            bias = draw.normal(self.routed, dtype=FP32, deviation=0.05)
        layer = et.MoE(router, self.routing, experts, shared, bias)
        results = [layer(draw.layout(batch), return_aux=True) for batch in x.split(sizes)]
        ids = torch.cat([aux.ids for _, aux in results]).long()

        logits = reference.logits(router, x)
        best, _ = reference.route(logits, self.routing, bias)
        excused = reference.margins(logits, self.routing, bias) < NEAR_TIE
        expected = exact(x, ids, reference.weigh(logits, self.routing, ids))
        if shared is not None:
            expected += exact_shared(x, torch.zeros(len(x), 1).long(), torch.ones(len(x), 1))
        expected.masked_fill_(((ids != best).any(dim=-1) & ~excused)[:, None], math.nan)
        return torch.cat([y for y, _ in results]), expected


@dataclass
class Gemms:
    """The cases of a seed are five calls, each on a list, a stack or a batch of its own."""

    a: object
    b: object
    packed: bool = False
    out: torch.dtype = BF16
    backend: str = ""

    def runs_on(self, device):
        return device != "cpu" or not self.backend

    def check(self, seed):
        draw = Draw(seed)
        ratios, rows = [], 0
        for _ in range(CASES_OF_A_SEED):
            for c, a, b in draw.choice([self.lists, self.lists, self.stack, self.batch])(draw):
                ratios.append(self.error(c, a, b))
                rows += math.prod(c.shape[:-1])
        return torch.stack(ratios).max(), rows

    def error(self, c, a, b):
        """Each element may be off by its own rounding, and by that of a sum in float32."""
        expected, info = a @ b.mT, torch.finfo(c.dtype)
        rounding = info.eps / 2 * expected.abs().clamp(min=info.tiny)
        return worst((c.double() - expected).abs(), rounding + 2**-19 * (a.abs() @ b.abs().mT))

    def sizes(self, draw, groups):
        """M, N and K. Half of the time, rows are aligned as a GPU's fast paths need."""
        step = max(samples.column_multiple(side) for side in (self.a, self.b))
        n_step, k_step = (8, 64) if draw.random() < 0.5 else (1, step)
        most_n = 4096 if groups <= 4 else 1024
        return draw.size(2048, 300), draw.size(most_n, 300, n_step), draw.size(4096, 512, k_step)

    def passed(self, draw, operand, packed=False):
        operand = samples.map_arrays(draw.layout, operand)
        if getattr(operand, "format", "") in ("nvfp4", "mxfp4") and draw.random() < 0.3:
            operand = operand.with_scale_layout("swizzled")
        return et.pack(operand) if packed else operand

    def matrix(self, draw, rows, columns, encoding):
        return samples.map_arrays(lambda part: part[0], draw.weight(1, rows, columns, encoding))

    def lists(self, draw):
        groups = draw.choice([1, 2, 3, 4] * 10 + [36])
        shapes = [self.sizes(draw, groups) for _ in range(groups)]
        a = [self.matrix(draw, m * (draw.random() > 0.05), k, self.a) for m, _, k in shapes]
        b = [self.matrix(draw, n, k, self.b) for _, n, k in shapes]
        lefts = [self.passed(draw, each) for each in a]
        rights = [self.passed(draw, each, self.packed) for each in b]
        c = et.grouped_gemm(lefts, rights, out_dtype=self.out)
        return list(zip(c, map(reference.values, a), map(reference.values, b), strict=True))

    def multiply(self, draw, a, b, **options):
        sides = self.passed(draw, a), self.passed(draw, b, self.packed)
        c = et.grouped_gemm(*sides, out_dtype=self.out, **options)
        return c, reference.values(a), reference.values(b)

    def batch(self, draw):
        groups = draw.size(8, 3)
        m, n, k = self.sizes(draw, groups)
        a, b = draw.weight(groups, m, k, self.a), draw.weight(groups, n, k, self.b)
        return [self.multiply(draw, a, b)]

    def stack(self, draw):
        """Groups may be empty, and the last rows may belong to none."""
        groups = draw.size(24, 6)
        m, n, k = self.sizes(draw, groups)
        ends = list(accumulate(draw.randrange(m) * (draw.random() > 0.2) for _ in range(groups)))
        rows = ends[-1] + draw.choice([0, draw.randrange(20)])
        a, b = self.matrix(draw, rows, k, self.a), draw.weight(groups, n, k, self.b)
        c, a, b = self.multiply(draw, a, b, offsets=torch.tensor(ends, dtype=torch.int32))
        spans = [slice(*span) for span in pairwise([0, *ends, rows])]
        return [(c[s], a[s], each) for s, each in zip(spans, [*b, b[0] * 0], strict=True)]


def gpt_oss(gate, up):
    gate = gate.clamp(max=2)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-2, 2) + 1)


DEEPSEEK = et.Routing(8, "sigmoid", renormalize=True, scale=2.5, groups=8, top_groups=4)
QWEN = et.Routing(4, renormalize=True)

# Few widths fill their last tile or block of K. The planner must still choose every tile: it passes
# over the wide ones where K is short, or where much of the last would be padding.
FAMILIES = {
    "nvfp4_narrow": Layers("nvfp4", 1024, (64, 128), et.Routing(10, "sqrt_softplus"), 513),
    "nvfp4": Layers("nvfp4", 2064, (272,), DEEPSEEK, 64),
    "mxfp4": Layers(
        "mxfp4",
        1056,
        (288,),
        QWEN,
        24,
        biased=True,
        options={"activation": et.clamped_swiglu(2, 1.702, 1)},
        activation=gpt_oss,
    ),
    "int4": Layers("int4", 1056, (288,)),
    "int4_128": Layers("int4_128", 1152, (384,)),
    "fp8": Layers("fp8", 1040, (272,)),
    "nvfp4_portable": Layers("nvfp4", 1008, (240,), QWEN, 24, backend="portable"),
    "fp8_activations": Layers(
        "nvfp4",
        1040,
        (400,),
        options={"activations": "fp8"},
        tolerance=dict.fromkeys([BF16, FP16], 0.2),  # It is lossy, and a wrong tile is not near.
    ),
    "bf16": Layers(BF16, 1001, (203,)),
    "fp16_portable": Layers(FP16, 1000, (248,), backend="portable:sm_86"),
    "bf16_by_bf16": Gemms(BF16, BF16),
    "fp16_by_packed_fp16": Gemms(FP16, FP16, packed=True, out=FP32),
    "nvfp4_by_nvfp4": Gemms("nvfp4", "nvfp4", out=FP16),
    "nvfp4_by_packed_nvfp4": Gemms("nvfp4", "nvfp4", packed=True),
    "bf16_by_packed_mxfp4": Gemms(BF16, "mxfp4", packed=True),
    "fp16_by_packed_int4": Gemms(FP16, "int4", packed=True, out=FP16),
    "bf16_by_packed_int4_64": Gemms(BF16, "int4_64", packed=True),
    "bf16_by_packed_fp8": Gemms(BF16, "fp8", packed=True),
    "bf16_by_nvfp4_portable": Gemms(BF16, "nvfp4", backend="portable"),
}
