"""Finds which parameter each leaf of an optimizer's state depends on, by following its trace."""

from collections.abc import Sequence

import jax
import optax
from jax.extend import core

from sunformer.errors import UserError
from sunformer.parallel.elementwise import trial_update
from sunformer.trees import Params, by_name

Sources = frozenset[int]  # the parameters that a value depends on, by their index
_NONE = Sources()
_CALLS = ("jit", "closed_call", "checkpoint", "custom_jvp_call", "custom_vjp_call", "cond")


def state_sources(inner: optax.GradientTransformationExtraArgs, params: Params) -> list[int | None]:
    """Returns, for each leaf of the state, the index of the parameter it depends on, or None.

    Raises if anything depends on two, since they may be on different devices.
    """
    state = jax.eval_shape(inner.init, params)
    trace = jax.make_jaxpr(lambda x, state: (trial_update(inner, state, x), inner.init(x)))
    jaxpr, names = trace(params, state).jaxpr, list(by_name(params))
    weights = [Sources([i]) for i in range(len(names))]
    sources = [_NONE] * len(jax.tree.leaves(state))
    while True:  # one step's state reaches the next
        results = _propagate(jaxpr, weights + sources)
        updates, states = results[: len(names)], results[len(names) :]
        grown = [x | states[i] | states[len(sources) + i] for i, x in enumerate(sources)]
        if grown == sources:
            break
        sources = grown
    for depends_on in (*map(Sources.union, weights, updates), *sources):
        if len(depends_on) > 1:
            first, second = (names[i] for i in sorted(depends_on)[:2])
            raise UserError(
                f"the optimizer combines different tensors ({first} and {second}), which sharding "
                "puts on different devices; clip with max_grad_norm in place of "
                "optax.clip_by_global_norm, or set its collective to 'replicated'"
            )
    return [min(depends_on, default=None) for depends_on in sources]


def _propagate(jaxpr: core.Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
    """Returns the parameters that each of a jaxpr's outputs depends on, given its inputs'.

    Each result of a loop or a kernel is taken to depend on all of its operands.
    """
    known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [known.get(id(x), _NONE) for x in equation.invars]
        if equation.primitive.name in _CALLS:
            choice = operands.pop(0) if equation.primitive.name == "cond" else _NONE
            branches = [_propagate(x, operands) for x in core.jaxprs_in_params(equation.params)]
            results = [choice.union(*each) for each in zip(*branches, strict=True)]
        else:
            results = [_NONE.union(*operands)] * len(equation.outvars)
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return [known.get(id(x), _NONE) for x in jaxpr.outvars]
