"""Two models' activations and a router of one's own, compiled into a layer's kernels."""

import torch

import expertile as et
import expertile.tile as tl


@tl.jit
def gpt_oss(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = tl.minimum(gate, 7.0)
    return gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1)


@tl.jit
def kimi_k3(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return 4 * tl.libdevice.tanh(gate / 4) * tl.sigmoid(gate) * 25 * tl.libdevice.tanh(up / 25)


@tl.jit
def standardized_softmax(logits: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """Gives each token's logits a mean of zero and a variance of one first."""
    centered = logits - tl.sum(logits) / experts
    return tl.softmax(centered * tl.rsqrt(tl.sum(centered * centered) / experts + 1e-6))


def main() -> None:
    count, hidden, intermediate = 12, 256, 128
    device = et.default_device()

    def weight(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device) * shape[-1] ** -0.5

    gate, up = (et.quantize(weight(count, intermediate, hidden)) for _ in range(2))
    down = et.quantize(weight(count, hidden, intermediate))
    router = weight(count, hidden)
    routing = et.Routing(top_k=2, score=standardized_softmax)
    x = torch.randn(50, hidden, dtype=torch.bfloat16, device=device)
    for activation in (gpt_oss, kimi_k3):
        layer = et.MoE(router, routing, et.Experts(gate, up, down, activation))
        print(f"{layer.experts.activation}: |y| = {layer(x).float().norm():.2f}")


if __name__ == "__main__":
    main()
