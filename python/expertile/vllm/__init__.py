"""A plugin for vLLM. It changes nothing without `--additional-config '{"expertile": true}'`."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.platforms import current_platform

    # A layer can be replaced only once, and the plugins of other platforms replace this one.
    if current_platform.is_cuda() or current_platform.is_cpu():
        from expertile.vllm import _layer  # noqa: F401
