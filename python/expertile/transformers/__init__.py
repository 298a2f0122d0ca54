"""Hugging Face models whose experts run here.

Importing this registers `experts_implementation="expertile"`.
"""

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from expertile.transformers._implementation import run_experts
from expertile.transformers._loading import from_pretrained

__all__ = ["from_pretrained"]

ALL_EXPERTS_FUNCTIONS.register("expertile", run_experts)
