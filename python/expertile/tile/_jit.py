"""`jit`: tracing a function once for each kind of arguments, and launching it."""

import inspect
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from expertile._core import Activation, Score
from expertile.tile import _native, _types
from expertile.tile._arguments import CPU, Constant, Guard, Pointer, constant, describe, guard
from expertile.tile._expressions import fill, plain
from expertile.tile._source import Source, Watches
from expertile.tile._tensor import tensor
from expertile.tile._walker import Walker

# All but the first two are for tuning Triton's compiler and launch, and are ignored.
_OPTIONS = {"num_warps", "debug", "num_stages", "num_ctas", "maxnreg", "launch_cooperative_grid"}

_RECENT_PLANS = 8

_watches: ContextVar[Watches] = ContextVar("watches")


class Plan(NamedTuple):
    """How to launch a trace, and by what the binding knows another call that it suits."""

    kernel: _native.Kernel
    gpu: int
    stream: Callable[[int], int] | None
    warps: int
    words: list[object]
    watches: tuple[tuple[Callable[[str], object], str, object], ...]
    keywords: tuple[str, ...] = ()
    guards: tuple[Guard | None, ...] = ()


class Traced:
    """A kernel for one kind of arguments. `str` gives its text form."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __str__(self) -> str:
        return str(self._plan.kernel)

    def cuda_source(self) -> str:
        """What a launch on a GPU would compile."""
        return self._plan.kernel.cuda_source(self._plan.warps, self._plan.words)


def _annotation(parameter: inspect.Parameter) -> Any:
    """What the language makes of an annotation, which may be a string."""
    annotation = parameter.annotation
    if isinstance(annotation, str):
        return getattr(_types, annotation.rpartition(".")[2], None)
    return annotation


def _declare(kind: Any, annotation: Any, types: list[str], gpus: set[int]) -> Any:
    """Lists the parameters that an argument becomes, and returns its template for `fill`."""
    if isinstance(kind, Constant):
        return plain(kind.value)
    if isinstance(kind, Pointer):
        gpus.add(kind.gpu)
        types.append(("*k" if kind.is_const or annotation is _types.const else "*") + kind.element)
    elif isinstance(kind, str):
        types.append(annotation.name if isinstance(annotation, _types.dtype) else kind)
    else:
        container, *items = kind
        return getattr(container, "_make", tuple)([_declare(x, None, types, gpus) for x in items])
    return ...


class JITFunction:
    """A kernel, launched as `kernel[grid](...)`, or a function that kernels call."""

    def __init__(
        self, function: Callable[..., Any], debug: bool = False, text: str | None = None
    ) -> None:
        update_wrapper(self, function)
        self.fn = function
        self.source = Source(function, text)
        self._debug = debug
        self._traces: dict[tuple[object, ...], Plan] = {}
        self._recent: list[Plan] = []
        parameters = self.source.signature.parameters
        self._annotations = {name: _annotation(p) for name, p in parameters.items()}
        self._defaults = {n: p.default for n, p in parameters.items() if p.default is not p.empty}

    def __repr__(self) -> str:
        return f"<kernel {self.fn.__qualname__} at {id(self):#x}>"

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        watches = _watches.get(None)
        if watches is None:
            raise TypeError(f"outside a kernel, launch {self.fn.__name__} with a grid: [grid](...)")
        scope = {name: plain(value) for name, value in self._bind(arguments, options).items()}
        return Walker(self.source, scope, watches).run(self.source.definition.body)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """`grid` is up to three counts, or a function from the arguments by name to those."""
        return partial(_native.dispatch, self, self._recent, grid)

    def trace(self, *arguments: Any, **options: Any) -> Traced:
        """Traces the kernel as a launch with these arguments would, but does not run it."""
        return Traced(self._plan(arguments, options))

    @property
    def arity(self) -> int:
        """The number of its parameters that have no default."""
        return len(self._annotations) - len(self._defaults)

    def as_activation(self) -> Activation:
        return _native.activation(self.fn.__name__, self.arity, self._one_result)

    def as_score(self) -> Score:
        return _native.score(self.fn.__name__, self.arity, self._one_result)

    def __reduce__(self) -> str:
        """It is pickled and copied by name, as a plain function is."""
        return self.fn.__qualname__

    def _one_result(self, arguments: list[tensor]) -> tensor:
        token = _watches.set({})
        try:
            result = self(*arguments)
        finally:
            _watches.reset(token)
        if not isinstance(result, tensor):
            raise TypeError(
                f"{self.fn.__name__} returns {type(result).__name__}, expected one tile"
            )
        return result

    def _launch(self, grid: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        plan = self._plan(arguments, options)
        _native.launch(plan, self._counts(grid, arguments, options), plan.words)
        if all(plan.guards):
            self._recent[:] = [plan, *self._recent[: _RECENT_PLANS - 1]]

    def _counts(self, grid: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> list[int]:
        if callable(grid):
            grid = grid(
                self._defaults | dict(zip(self._annotations, arguments, strict=False)) | options
            )
        if not isinstance(grid, tuple | list) or not 1 <= len(grid) <= 3:
            raise TypeError(f"{self.fn.__name__}: the grid is {grid!r}, expected 1 to 3 counts")
        return [*map(operator.index, grid), 1, 1][:3]

    def _bind(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self.source.signature.bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"{self.fn.__name__}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _plan(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Plan:
        settings = {
            n: v for n, v in options.items() if n in _OPTIONS and n not in self._annotations
        }
        named = self._bind(arguments, {n: v for n, v in options.items() if n not in settings})
        guards = {name: guard(value, constant(value), 0) for name, value in settings.items()}
        words: list[object] = []
        kinds = []
        for name, value in named.items():
            word = len(words)
            is_constant = self._annotations[name] is _types.constexpr
            kinds.append(constant(value) if is_constant else describe(value, words))
            guards[name] = guard(value, kinds[-1], word)

        debug = bool(settings.get("debug", self._debug))
        key = (debug, *kinds)
        plan = self._traces.get(key)
        if plan is None or any(find(name) is not value for find, name, value in plan.watches):
            plan = self._traces[key] = self._trace(debug, *kinds)
        given = (*list(named)[: len(arguments)], *options)
        return plan._replace(
            warps=operator.index(settings.get("num_warps", 4)),
            words=words,
            keywords=tuple(options),
            guards=tuple(guards[name] for name in given),
        )

    def _trace(self, debug: bool, *kinds: object) -> Plan:
        types: list[str] = []
        gpus: set[int] = set()
        annotations = self._annotations.values()
        templates = tuple(
            _declare(k, a, types, gpus) for k, a in zip(kinds, annotations, strict=True)
        )
        if len(gpus) > 1:
            devices = " and ".join("cpu" if gpu == CPU else f"cuda:{gpu}" for gpu in sorted(gpus))
            raise ValueError(
                f"{self.fn.__name__}: its arrays are on {devices}, expected one device"
            )
        watches: Watches = {}

        def body(values: list[tensor]) -> None:
            self(**dict(zip(self._annotations, fill(templates, values), strict=True)))

        token = _watches.set(watches)
        try:
            kernel = _native.Kernel(self.fn.__name__, types, body, debug)
        finally:
            _watches.reset(token)
        gpu = min(gpus, default=CPU)
        # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
        stream = None if gpu == CPU else sys.modules["torch"]._C._cuda_getCurrentRawStream
        return Plan(kernel, gpu, stream, 0, [], tuple(watches.values()))


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    debug: bool | None = None,
    noinline: bool | None = None,
    do_not_specialize: object = None,
    do_not_specialize_on_alignment: object = None,
) -> Any:
    """Makes a function a kernel. With `debug`, assertions and integer overflow are checked.

    The other options are Triton's, and are ignored: calls are always inlined, and the value of an
    argument never changes its type.
    """
    make = partial(JITFunction, debug=bool(debug))
    return make if fn is None else make(fn)
