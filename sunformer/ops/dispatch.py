"""The one dispatcher. A back end registers, for an op, what it refuses and how it runs."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from sunformer.errors import UserError
from sunformer.ops import cuda, derivatives, native
from sunformer.ops.cuda import cublaslt
from sunformer.ops.sharding import Arrays, Axes, Given, call_per_row, present, rows_of
from sunformer.plugins import load_plugin
from sunformer.trees import Function, Tree

OPS = ("attention", "linear", "activate", "add_norm", "linear_cross_entropy", "adamw")
OURS = ("auto", "xla", "native", "cuda", "cudnn", "cublaslt")
_BACKENDS: dict[str, "Backend"] = {}

Refusal = Callable[..., str | None]


class RefusedError(UserError):
    """A named back end cannot run a call."""

    def __init__(self, backend: str, op: str, reason: str) -> None:
        super().__init__(f"backend={backend!r} cannot run this {op}: {reason}. Use 'auto'.")
        self.reason = reason


def _absent(*_: object) -> NoReturn:
    raise TypeError("this op's kernels have only a forward function")


class Kernels(NamedTuple):
    """A back end's hand-written passes for one op, with the signatures that the op defines."""

    forward: Function
    backward: Function = _absent
    plan: Function = _absent


class Backend:
    """A named set of implementations of ops, which `backend=name` chooses.

    It replaces any earlier one of that name.

    Args:
      platform: the only one that it runs on: "cpu", "cuda", "rocm" or "tpu".
      unavailable: gives the reason, if this machine or this installation cannot run it.
    """

    def __init__(
        self, name: str, *, platform: str | None = None, unavailable: Refusal | None = None
    ) -> None:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(f"a back end's name must be one word, such as 'mine'; got {name!r}")
        if name in OURS and name in _BACKENDS:
            raise UserError(f"{name!r} is the name of one of sunformer's back ends; take another")
        platforms = None, "cpu", "cuda", "rocm", "tpu"
        if platform not in platforms:
            raise UserError(f"platform must be one of {platforms}, got {platform!r}")
        self.name, self.platform, self._unavailable = name, platform, unavailable
        self.ops: dict[str, Function | Kernels] = {}
        self._refusals: dict[str, Refusal | None] = {}
        _BACKENDS[name] = self

    def register(self, op: str, run: Function | Kernels, *, refusal: Refusal | None = None) -> None:
        """Registers `run` for `op`: a JAX function of its positional arguments.

        JAX differentiates it. It is passed each option that it names. A call that sets any other is
        refused. `refusal` takes the same arguments, and gives a further reason to refuse, or None.
        """
        if not isinstance(run, Kernels):
            if op not in OPS:
                raise UserError(f"op must be one of {', '.join(OPS)}; got {op!r}")
            if not callable(run):
                raise UserError(f"{self.name}'s {op} must be a function, got {run!r}")
        self.ops[op], self._refusals[op] = run, refusal

    @staticmethod
    def named(name: str, op: str | None = None) -> "Backend":
        """Returns the back end with a name or `module:name`. It must have `op`, if given."""
        if isinstance(name, str) and ":" in name:
            backend = load_plugin("backend", name)
            if not isinstance(backend, Backend):
                raise UserError(f"backend={name!r} must be a sunformer.Backend, got {backend!r}")
        else:
            backend = _BACKENDS.get(name)
        known = [x for x in _BACKENDS.values() if x is AUTO or op is None or op in x.ops]
        if backend is None or (op and backend is not AUTO and op not in backend.ops):
            names = ", ".join(x.name for x in known)
            use = f" for {op}" if op else ""
            hint = "" if backend else ". One of your own must be made or imported first"
            raise UserError(
                f"backend must be one of {names} or module:name{use}; got {name!r}{hint}"
            )
        return backend

    def unavailable(self) -> str | None:
        """Returns why this machine or installation cannot run it, or None."""
        return self._unavailable() if self._unavailable else None

    def misplaced(self) -> str | None:
        """Returns a reason if JAX's default device is not of its platform, or else None."""
        platform = default_platform()
        if self.platform in (None, platform):
            return None
        return f"it runs on {self.platform}, and JAX is running on {platform}"

    def refusal(self, op: str, /, *arguments: object, **options: object) -> str | None:
        """Returns why it cannot run `op` on these arguments, or None."""
        refuse = self._refusals[op]
        return (refuse(*arguments, **options) if refuse else None) or self.unavailable()

    def kernels(self, op: str) -> Kernels:
        if not isinstance(run := self.ops[op], Kernels):
            reason = "a plain function has no log-sum-exp to give, which mesh.sequence needs"
            raise RefusedError(self.name, op, reason)
        return run


AUTO = Backend("auto")
XLA = Backend("xla")
NATIVE = Backend("native", platform="cpu", unavailable=native.unavailable)
CUDA = Backend("cuda", platform="cuda", unavailable=cuda.unavailable)
CUDNN = Backend("cudnn", platform="cuda", unavailable=cuda.unsuitable)
# "auto" does not take it, since it has not run on a GPU.
CUBLASLT = Backend("cublaslt", platform="cuda", unavailable=cublaslt.unavailable)


def default_platform() -> str:
    if cuda.gpu():
        return "cuda"
    return "rocm" if jax.default_backend() == "gpu" else jax.default_backend()


_is_for_cpu = jax.make_user_context(default_value=False)  # which `jit`'s caches are keyed by


def tracing_for_this_device() -> AbstractContextManager[None]:
    """Returns a context for tracing a program that runs here, and is not exported.

    If JAX has only the CPU, the other platforms' kernels are then not traced.
    """
    return _is_for_cpu(jax.default_backend() == "cpu")


def on_platform(call: Function, choices: Mapping[str, object], *arrays: Tree) -> Tree:
    """Runs `call(choice, *arrays)` with the choice of the lowering platform, or "default"."""
    if _is_for_cpu.value and "cpu" in choices:
        return call(choices["cpu"], *arrays)
    branches = {platform: functools.partial(call, x) for platform, x in choices.items()}
    return jax.lax.platform_dependent(*arrays, **branches)


class Choice(NamedTuple):
    """The back ends of one call, at most one for each platform. It can be a static argument."""

    op: str
    backends: tuple[Backend, ...]
    isa: str | None = None  # of the native kernels, so that another is traced anew

    @property
    def kernels(self) -> dict[str, Kernels]:
        return {x.platform or "default": x.kernels(self.op) for x in self.backends}

    def run(self, call: Function, *arrays: Tree) -> Tree:
        """Returns `call(kernels, *arrays)`, with the kernels chosen at lowering."""
        if self.backends == (XLA,):
            return call(XLA.kernels(self.op), *arrays)
        return on_platform(call, self.kernels, *arrays)

    def forward(self, *arrays: Tree) -> Tree:
        """Returns `kernels.forward(*arrays)`, with the kernels chosen at lowering."""
        return self.run(lambda kernels, *xs: kernels.forward(*xs), *arrays)

    def run_per_row(
        self,
        call: Function,
        arrays: Given,
        axes: Axes,
        on_xla_too: bool = False,
        reference: Function | None = None,
    ) -> Arrays:
        """Runs row-wise kernels that XLA cannot map or split, so that `vmap` and sharding work.

        Arrays that are None are left out. Its derivatives are those of `reference(arrays)`, or else
        of the XLA kernels.
        """

        def mapped(kernels: Kernels, arrays: Arrays) -> Arrays:
            kernel = functools.partial(call, kernels)
            splits_itself = kernels is xla and not on_xla_too
            return kernel(arrays) if splits_itself else call_per_row(kernel, arrays, axes)

        given, xla = present(arrays), XLA.kernels(self.op)
        if not given[rows_of(given, axes)].size:
            return call(xla, given)
        reference = reference or functools.partial(call, xla)
        return derivatives.like(reference, functools.partial(self.run, mapped), given)


def for_dtypes(*dtypes: str | None) -> list[Backend]:
    """Returns the back ends that "auto" tries for a layer's op in these dtypes.

    The CUDA kernels have run on a GPU only in bfloat16.
    """
    return [NATIVE, CUDA] if set(dtypes) - {None, "float32"} == {"bfloat16"} else [NATIVE]


def choose(op: str, name: str, *problem: object, among: Sequence[Backend] = (NATIVE,)) -> Choice:
    """Returns the back ends that run a call of `op`. Raises if a named one refuses it.

    "auto" is the first of `among` that accepts `problem` on each platform, and XLA on the rest.
    """
    if (named := Backend.named(name, op)) is AUTO:
        native.report_if_missing()
        first: dict[str | None, Backend] = {}
        for x in among:
            if op in x.ops and not x.refusal(op, *problem):
                first.setdefault(x.platform, x)
        backends = (*first.values(), XLA)
    else:
        named.kernels(op)  # a plain function is refused before its `refusal` is asked
        if reason := named.refusal(op, *problem):
            raise RefusedError(name, op, reason)
        backends = (named,)
    return Choice(op, backends, native.instruction_set() if NATIVE in backends else None)


class _Default(NamedTuple):
    value: object


def default_if(condition: object, value: object) -> object:
    """Wraps `value` as a default if `condition` holds, so a user's function need not take it.

    None and False count as defaults unwrapped.
    """
    return _Default(value) if condition else value


class Delegate(NamedTuple):
    """A user's plain function that runs a whole op, with checks of its options and results."""

    op: str
    backend: Backend
    function: Function

    def __call__(self, like: Tree, *arguments: object, **options: object) -> Tree:
        """Calls the function, and checks that the result has the shapes and dtypes of `like`."""

        def types(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", tree)

        result = self.function(*arguments, **self._accepted(arguments, options))
        if (got := types(result)) != types(like):
            raise UserError(f"{self.backend.name}'s {self.op} must return {types(like)}, got {got}")
        return result

    def _accepted(
        self, arguments: tuple[object, ...], options: dict[str, object]
    ) -> dict[str, object]:
        """Returns the options that the function names. Raises if it cannot take the call."""
        # A function's **kwargs would swallow what it does not know, so only names count.
        named = {
            x.name
            for at, x in enumerate(inspect.signature(self.function).parameters.values())
            if x.kind == x.KEYWORD_ONLY
            or (x.kind == x.POSITIONAL_OR_KEYWORD and at >= len(arguments))
        }
        passed, missing = {}, []
        for name, x in options.items():
            if name in named:
                passed[name] = x.value if isinstance(x, _Default) else x
            elif not (x is None or x is False or isinstance(x, _Default)):
                missing.append(name)
        lacks = f"its function has no parameter for {', '.join(missing)}" if missing else None
        backend = self.backend
        if reason := lacks or backend.misplaced() or backend.refusal(self.op, *arguments, **passed):
            raise RefusedError(self.backend.name, self.op, reason)
        return passed


def delegate(op: str, name: str) -> Delegate | None:
    """Returns a back end's plain function for `op`, or None if it has kernels, for `choose`."""
    backend = Backend.named(name, op)
    run = backend.ops.get(op)
    return None if run is None or isinstance(run, Kernels) else Delegate(op, backend, run)
