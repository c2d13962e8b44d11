"""Ways to run GPT-2's step that only a card can choose among. Each is timed against the default.

A candidate wins if it is over 1% faster, and a t-test on the rounds tells that from chance.
"""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from experiments import workloads
from experiments.findings import Finding, gain, raw
from experiments.gpu.steps import GPT2, config_of, on_one_state, race, rows_of
from experiments.workloads import Settings
from sunformer.ops.cross_entropy import default_chunk
from sunformer.ops.dispatch import CUBLASLT
from sunformer.training.loop import Loop
from sunformer.training.trainer import make_trainer
from sunformer.trees import Tree

_DEFAULT = "the default"
_XLA_RECORDS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"


class Candidate(NamedTuple):
    settings: Settings
    options: Mapping[str, str | bool] | None = None  # XLA's, for `cuda.compiler_options`


COMMAND_BUFFERS = {
    "no command buffers": Candidate({}, {"xla_gpu_enable_command_buffer": ""}),
    # By default the loop over the loss's chunks lies between two.
    "one command buffer": Candidate(
        {},
        {
            "xla_gpu_enable_command_buffer": f"{_XLA_RECORDS},WHILE",
            "xla_gpu_command_buffer_unroll_loops": True,
        },
    ),
    "concurrent command buffers": Candidate(
        {}, {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
    ),
}
EPILOGUES = {
    "the biases' gradients": Candidate({"kernels.product_backend": CUBLASLT.name}),
    "those, and GELU": Candidate({"kernels.backend": CUBLASLT.name}),
}


class _LoopWithOptions(Loop):
    options: Mapping[str, str | bool] | None = None

    def compiled(self) -> Tree:
        if self._compiled is None:
            inputs = self.trainer.inputs(self.dataset.train, self.step)
            self._compiled = self.trainer.step.lower(self.state, *inputs).compile(self.options)
        return self._compiled


def _contest(title: str, given: Mapping[str, Candidate], toy: bool) -> Finding:
    """Times the candidates that run and whose first step agrees. On a toy, a failure is raised."""
    config = config_of(GPT2, toy)
    weights = workloads.initial_weights(config)
    base = workloads.random_loop(make_trainer(config), weights)

    def prepare(candidate: Candidate) -> Loop:
        trainer = make_trainer(config_of(GPT2 | candidate.settings, toy))
        loop = _LoopWithOptions(trainer, base.dataset, base.state)
        loop.options = candidate.options
        loop.compiled()
        return loop

    def first_step(loop: Loop) -> list[float]:
        loop.state = base.trainer.init(weights)
        ((_, metrics),) = loop.run_until(1)
        del loop.state
        return [float(metrics["loss"]), float(metrics["grad_norm"])]

    with ThreadPoolExecutor() as pool:
        prepared = {name: pool.submit(prepare, x) for name, x in given.items()}
        loops = {_DEFAULT: prepare(Candidate({}))}
    want, faults = first_step(loops[_DEFAULT]), []
    for name, future in prepared.items():
        try:
            np.testing.assert_allclose(first_step(future.result()), want, rtol=0.01)
            loops[name] = future.result()
        except Exception as error:  # the others can still be timed
            if toy:
                raise
            faults.append(f"{name} FAILED: {' '.join(str(error).split())[:300]}.")

    timings = race(on_one_state(loops, base.state), turn=10)
    rows, about = rows_of(config, timings, _DEFAULT)
    claims = [
        gain(name, "speed", np.divide(timings[_DEFAULT].rounds, x.rounds), margin=0.01)
        for name, x in timings.items()
        if name != _DEFAULT
    ]
    return Finding(
        f"{title}: GPT-2 124M, {about}", " ".join(faults), claims, {"": rows}, raw(timings)
    )


def candidates(toy: bool) -> Finding:
    usual = 16 if toy else default_chunk(GPT2["model.vocab_size"])
    sizes = [usual] if toy else [usual // 2, 2 * usual, 6 * usual]  # the last is the whole batch
    settings: list[Settings] = [{"kernels.loss_chunk": size} for size in sizes]
    settings += [{"kernels.split_qkv": x} for x in (["both"] if toy else ["none", "both"])]
    given = {f"{field}={x}": Candidate(each) for each in settings for field, x in each.items()}
    return _contest("Candidates", given | COMMAND_BUFFERS, toy)


def epilogues(toy: bool) -> Finding:
    """These have a process to themselves, since a fault in a kernel ends all work on the card."""
    if not (reason := CUBLASLT.unavailable()):
        return _contest("cuBLASLt's epilogues", EPILOGUES, toy)
    if not toy:
        raise RuntimeError(f"our call of cuBLASLt cannot run: {reason}")
    return Finding(
        "cuBLASLt's epilogues", f"Not rehearsed: {reason}.", results={"left out": reason}
    )
