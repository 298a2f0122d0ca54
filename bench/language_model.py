"""Whole models under transformers, with its experts and with ours.

`speed` makes a random model of Qwen3-30B's layer shape. `perplexity` takes a trained one.
"""

import argparse
import copy
import gc
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import expertile as et
from expertile.transformers import from_pretrained

QWEN3_30B = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
LARGEST = 6 * 448 * 2.0**-15  # Its global scale is a power of two, so weights fit in bfloat16.
PROMPT, NEW_TOKENS = 512, 32


def random_model(layers: int, vocabulary: int, device: str) -> transformers.PreTrainedModel:
    """Its experts are on NVFP4's grid, so that every contender computes the same function."""
    config = transformers.Qwen3MoeConfig(
        **QWEN3_30B, num_hidden_layers=layers, vocab_size=vocabulary
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.clamp_(-LARGEST, LARGEST)[:, [0, -1], 0] = LARGEST  # In both gate and up.
            weight.copy_(et.quantize(weight).dequantize())
    return model.eval()


def packed_bytes() -> int:
    """What our experts hold on the GPU, which PyTorch does not count."""
    layers = [each for each in gc.get_objects() if type(each) is et.Experts]
    return sum(layer.weight_bytes for layer in layers if layer.device != "cpu")


def seconds(work: Callable[[], object]) -> float:
    """The median of three runs, after one more."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[1]


def measure(model: transformers.PreTrainedModel, prompt: torch.Tensor) -> list[float]:
    """Tokens a second: of the prompt, and then generated for one sequence and for 32."""

    def generating(batch: int) -> float:
        starts = prompt[0, :batch, None]
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return batch * NEW_TOKENS / seconds(lambda: model.generate(starts, **lengths))

    return [PROMPT / seconds(lambda: model(prompt, logits_to_keep=1)), *map(generating, (1, 32))]


def report(
    name: str, model: transformers.PreTrainedModel, prompt: torch.Tensor, expected: torch.Tensor
) -> None:
    on_gpu = model.device.type != "cpu"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    rates = (f"{rate:9.0f}" for rate in measure(model, prompt))
    peak = torch.cuda.max_memory_allocated() + packed_bytes() if on_gpu else 0
    logits = model(prompt).logits[0].float().cpu()
    error = ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()
    same = (logits.argmax(1) == expected.argmax(1)).float().mean()
    print(f"{name:16} {error:9.2%} {same:9.1%} {peak / 1e9:9.2f}", *rates, flush=True)


def speed(options: argparse.Namespace) -> None:
    device = options.device
    model = random_model(options.layers, options.vocabulary, device)
    prompt = torch.randint(options.vocabulary, (1, PROMPT), device=device)
    exact = copy.deepcopy(model).float()
    exact.set_experts_implementation("eager")
    expected = exact(prompt).logits[0].cpu()
    del exact

    print("The logits against float32's, peak GB on the GPU while running, and tokens a second")
    titles = ("error", "same top", "peak GB", "prompt", "batch 1", "batch 32")
    print(f"{'':16}", *(f"{title:>9}" for title in titles))
    report("transformers", model, prompt, expected)
    model.set_experts_implementation("expertile")
    report("bfloat16", model, prompt, expected)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_original_format=False)
        for name, place in (("NVFP4", device), ("NVFP4 on the CPU", "cpu")):
            model = from_pretrained(folder, "nvfp4", device=device, experts_device=place)
            report(name, model, prompt, expected)


def perplexity(options: argparse.Namespace) -> None:
    name, device = options.model, options.device
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(options.text.read_text(), return_tensors="pt").input_ids[0]
    windows = tokens.to(device).unfold(0, PROMPT, PROMPT)[: options.windows, None]
    print(f"Perplexity of {len(windows)} windows of {PROMPT} tokens")
    for format in ("transformers", None, *options.formats):
        if format == "transformers":
            model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
        else:
            model = from_pretrained(name, format, device=device)
        loss = sum(model(window, labels=window).loss.item() for window in windows) / len(windows)
        print(f"{format or 'unquantised':16} {math.exp(loss):8.3f}", flush=True)
        del model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=et.default_device())
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("speed")
    command.add_argument("--layers", type=int, default=4)
    command.add_argument("--vocabulary", type=int, default=8192)
    command.set_defaults(run=speed)
    command = commands.add_parser("perplexity")
    command.add_argument("text", type=Path)
    command.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    command.add_argument("--windows", type=int, default=16)
    command.add_argument("--formats", nargs="+", default=["fp8", "nvfp4", "int4", "mxfp4"])
    command.set_defaults(run=perplexity)
    options = parser.parse_args()
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        options.run(options)


if __name__ == "__main__":
    main()
