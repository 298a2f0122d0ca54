"""A plugin for vLLM. It changes nothing without `--additional-config '{"expertile": true}'`."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    from expertile.vllm._experts import choose_method

    # vLLM's registry of replaced layers would miss models that subclass this one, like gpt-oss.
    RoutedExperts._get_quant_method = choose_method
