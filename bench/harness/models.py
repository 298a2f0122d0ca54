"""The MoE layers of published models that have gated experts, and the least time each can take."""

from dataclasses import dataclass

from expertile import Routing

# Measured on an H100: a long read, and a burst of cuBLAS in bfloat16.
BYTES_PER_MICROSECOND = 3.02e6
FLOP_PER_MICROSECOND = 798e6

# Of one weight, with its share of a scale.
NVFP4_BYTES = 9 / 16


@dataclass(frozen=True)
class Model:
    hidden: int
    intermediate: int
    experts: int
    shared_width: int
    routing: Routing

    def floor(
        self, tokens: int, used: float, *, whole_layer: bool, weight_bytes: float = NVFP4_BYTES
    ) -> float:
        """Microseconds for the memory or for the arithmetic, whichever is more.

        `used` experts have a token. The whole layer adds the router and the shared expert.
        """
        expert = 3 * self.hidden * self.intermediate
        shared = 3 * self.hidden * self.shared_width if whole_layer else 0
        router = self.experts * self.hidden if whole_layer else 0
        moved = (used * expert + shared) * weight_bytes + 2 * (router + 2 * tokens * self.hidden)
        flop = 2 * tokens * (self.routing.top_k * expert + shared + router)
        return max(moved / BYTES_PER_MICROSECOND, flop / FLOP_PER_MICROSECOND)


def _softmax(top_k: int) -> Routing:
    return Routing(top_k, renormalize=True)


def _sigmoid(top_k: int, scale: float = 1.0) -> Routing:
    return Routing(top_k, "sigmoid", renormalize=True, scale=scale)


# Only shapes and routing are the models' own: all run plain SwiGLU, with no biases or clamps, and
# with no gate on the shared expert.
MODELS = {
    "mixtral-8x7b": Model(4096, 14336, 8, 0, _softmax(2)),
    "qwen2-moe": Model(2048, 1408, 60, 5632, Routing(4)),
    "qwen3-30b": Model(2048, 768, 128, 0, _softmax(8)),
    "qwen3-235b": Model(4096, 1536, 128, 0, _softmax(8)),
    "qwen3-next": Model(2048, 512, 512, 512, _softmax(10)),
    "qwen3.5-35b": Model(2048, 512, 256, 512, _softmax(8)),
    "qwen3.5-397b": Model(4096, 1024, 512, 1024, _softmax(10)),
    "deepseek-v2-lite": Model(2048, 1408, 64, 2816, Routing(6)),
    "deepseek-v2": Model(
        5120, 1536, 160, 3072, Routing(6, scale=16.0, groups=8, top_groups=3, group_rank="max")
    ),
    "deepseek-v3": Model(
        7168, 2048, 256, 2048, Routing(8, "sigmoid", True, scale=2.5, groups=8, top_groups=4)
    ),
    "deepseek-v4-flash": Model(4096, 2048, 256, 2048, Routing(6, "sqrt_softplus", True, 1.5)),
    "deepseek-v4-pro": Model(7168, 3072, 384, 3072, Routing(6, "sqrt_softplus", True, 2.5)),
    "kimi-k2": Model(7168, 2048, 384, 2048, _sigmoid(8, 2.827)),
    "glm-4.5-air": Model(4096, 1408, 128, 1408, _sigmoid(8)),
    "glm-4.5": Model(5120, 1536, 160, 1536, _sigmoid(8, 2.5)),
    "glm-5": Model(6144, 2048, 256, 2048, _sigmoid(8, 2.5)),
    "gpt-oss-20b": Model(2880, 2880, 32, 0, _softmax(4)),
    "gpt-oss-120b": Model(2880, 2880, 128, 0, _softmax(4)),
    "llama-4-scout": Model(5120, 8192, 16, 8192, Routing(1, "sigmoid")),
    "llama-4-maverick": Model(5120, 8192, 128, 8192, Routing(1, "sigmoid")),
    "olmoe": Model(2048, 1024, 64, 0, Routing(8)),
    "granite-1b": Model(1024, 512, 32, 0, _softmax(8)),
    "granite-3b": Model(1536, 512, 40, 0, _softmax(8)),
    "minimax-m2": Model(3072, 1536, 256, 0, _sigmoid(8)),
}
