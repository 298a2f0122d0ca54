"""Llama 4's block runs every expert on every token, and has no place for other experts."""

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class RoutedLlama4Moe(Llama4TextMoe):
    """Hands its experts the tokens' choices, as other families' blocks do."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)  # Zero but for the chosen experts.
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def reroute_llama4(model: torch.nn.Module) -> list[str]:
    """Returns the names of the experts of the blocks that it has changed."""
    blocks = {name: each for name, each in model.named_modules() if type(each) is Llama4TextMoe}
    for block in blocks.values():
        block.__class__ = RoutedLlama4Moe
    return [f"{name}.experts" for name in blocks]
