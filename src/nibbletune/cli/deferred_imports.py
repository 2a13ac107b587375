"""Putting off what transformers and torch import in advance, and a command seldom uses.

That is torch's compiler, its sharded tensors, sympy, accelerate and scipy, which take longer to
import than torch itself. Nothing is hidden: each is imported when it is first used, and
`sys.modules` stays true. Only the names below are put off, so a release that imports others is
merely slower.
"""

import builtins
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

_COMPILER = "torch._dynamo"
# These import it only to tell it what not to compile.
_MARKERS = ("torch._compile", "torch.compiler", "torch.optim.optimizer")
# transformers only calls these, reads their attributes, or gives them to isinstance.
DEFERRED_NAMES = {
    "accelerate": {"PartialState", "dispatch_model"},
    "accelerate.hooks": {"AlignDevicesHook", "add_hook_to_module"},
    "accelerate.utils": {
        "extract_model_from_parallel",
        "get_balanced_memory",
        "get_max_memory",
        "infer_auto_device_map",
        "reduce",
    },
    "accelerate.utils.modeling": {"clean_device_map", "get_max_layer_size"},
    "scipy.optimize": {"linear_sum_assignment"},
    "torch._dynamo._trace_wrapped_higher_order_op": {"TransformGetItemToIndex"},
    "torch.distributed._composable.fsdp": {"fully_shard"},
    "torch.distributed._functional_collectives": {"all_to_all_single_autograd", "wait_tensor"},
    "torch.distributed.fsdp": {"CPUOffloadPolicy", "MixedPrecisionPolicy"},
    "torch.distributed.tensor": {"DTensor", "Partial", "Replicate", "Shard", "distribute_tensor"},
    "torch.distributed.tensor._utils": {"compute_local_shape_and_global_offset"},
    "torch.distributed.tensor.placement_types": {"Shard", "_StridedShard"},
}
# It makes these for its table of ways to split a layer over devices, which no command uses.
_PLACEMENTS = ("Partial", "Replicate", "Shard")
# torch imports these, and sympy with them, for the first sum on the meta device. Until that module
# is imported no size is symbolic, and this is all that they do.
_SHAPES = "torch.fx.experimental.symbolic_shapes"
_ON_PLAIN_VALUES: dict[str, Callable[..., int]] = {
    "expect_true": lambda truth, skip=0: truth,
    "guard_or_false": lambda truth: truth,
    "guard_or_true": lambda truth: truth,
    "guard_size_oblivious": lambda truth: truth,
    "guarding_hint_or_throw": lambda size: size,
    "has_guarding_hint": lambda size: True,
    "is_nested_int": lambda size: False,
    "statically_known_true": lambda truth: truth,
    "sym_and": lambda *truths: all(truths),
    "sym_eq": lambda one, other: _as_tuples(one) == _as_tuples(other),
    "sym_or": lambda *truths: any(truths),
}


def defer_imports() -> None:
    """For the rest of the process, which must not have imported torch yet."""
    usual, compiler = builtins.__import__, _Compiler(_COMPILER)

    def deferring(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        importer = (globals or {}).get("__name__") or ""
        if level or name in sys.modules:
            module = usual(name, globals, locals, fromlist, level)
            if importer == "transformers" and name == "utils.import_utils":
                _list_models_quickly(module)
            return module
        known = fromlist and DEFERRED_NAMES.get(name, set()).issuperset(fromlist)
        if fromlist and known and importer.startswith("transformers."):
            return SimpleNamespace(**{each: _stand_in(name, each) for each in fromlist})
        if name == _SHAPES and fromlist and _ON_PLAIN_VALUES.keys() >= set(fromlist):
            return SimpleNamespace(**{each: partial(_on_shapes, each) for each in fromlist})
        if name == "sympy" and not fromlist and importer == "torch._prims_common":
            return _Sympy(name)
        if name == _COMPILER and not fromlist and importer in _MARKERS:
            vars(sys.modules["torch"]).setdefault("_dynamo", compiler)
            return sys.modules["torch"]
        if f"{name}.".startswith(f"{_COMPILER}."):
            compiler.imported()
        is_first = "torch" not in sys.modules
        module = usual(name, globals, locals, fromlist, level)
        if is_first and "torch" in sys.modules:
            vars(sys.modules["torch"]).setdefault("_dynamo", compiler)
        return module

    builtins.__import__ = deferring


def _on_shapes(name: str, *values: Any, **options: Any) -> Any:
    if _SHAPES not in sys.modules and all(map(_is_plain, values)):
        return _ON_PLAIN_VALUES[name](*values, **options)
    return getattr(import_module(_SHAPES), name)(*values, **options)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int)


def _as_tuples(value: object) -> object:
    return tuple(map(_as_tuples, value)) if isinstance(value, tuple | list) else value


def _list_models_quickly(import_utils: Any) -> None:
    """transformers searches each line of all its models' files for `__all__`, and does it twice."""
    if search := getattr(import_utils, "fetch__all__", None):
        import_utils.fetch__all__ = lambda text: search(text[text.rfind("\n__all__") + 1 :])
    listing = getattr(import_utils, "create_import_structure_from_path", None)
    if uncached := getattr(listing, "__wrapped__", None):
        import_utils.create_import_structure_from_path = cache(uncached)


class _Deferred(type):
    """Stands in for a function or a class. It is a class itself, so that annotations take it."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls.__name__ in _PLACEMENTS and cls.__module__ not in sys.modules:
            return object()
        return _real(cls)(*args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):  # typing looks for several, in any annotation
            raise AttributeError(name)
        return getattr(_real(cls), name)

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__module__ in sys.modules and isinstance(instance, _real(cls))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return cls.__module__ in sys.modules and issubclass(subclass, _real(cls))


def _stand_in(module: str, name: str) -> type:
    return _Deferred(name, (), {"__module__": module})


def _real(stand_in: type) -> Any:
    return getattr(__import__(stand_in.__module__, fromlist=["__name__"]), stand_in.__name__)


class _Sympy(ModuleType):
    """For torch's rules of promotion, which ask of every operand whether it is an expression."""

    Basic = _stand_in("sympy", "Basic")

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("sympy"), name)


class _Compiler(ModuleType):
    """`torch._dynamo`, until that is imported. Nothing is compiled before, so marks can wait."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._marks: list[tuple[str, Any]] = []

    def imported(self) -> ModuleType:
        if _COMPILER not in sys.modules:
            real = import_module(_COMPILER)
            for mark, function in self._marks:
                getattr(real, mark)(function)
        return import_module(_COMPILER)

    def __getattr__(self, name: str) -> Any:
        if _COMPILER not in sys.modules:
            if name in ("allow_in_graph", "assume_constant_result"):
                return partial(self._mark, name)
            if name == "disable":
                return self._disable
            if name == "graph_break":
                return lambda *_, **__: None
        return getattr(self.imported(), name)

    def _mark(self, mark: str, function: Any) -> Any:
        self._marks.append((mark, function))
        return function

    def _disable(self, fn: Any = None, *how: Any, **options: Any) -> Callable[..., Any]:
        if fn is None:
            return lambda fn: self._disable(fn, *how, **options)
        if isinstance(fn, type):
            return self.imported().disable(fn, *how, **options)

        @wraps(fn)
        def uncompiled(*args: Any, **kwargs: Any) -> Any:
            real = sys.modules.get(_COMPILER)
            return (real.disable(fn, *how, **options) if real else fn)(*args, **kwargs)

        return uncompiled
