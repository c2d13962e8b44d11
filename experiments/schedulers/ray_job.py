"""Trains one run on two nodes with Ray Train, which starts it again after a pre-emption.

python -m experiments.schedulers.ray_job ADDRESS CONFIG WORKDIR
"""

import sys

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.v2.jax import JaxTrainer

import sunformer


def train(arguments: dict[str, str]) -> None:
    sunformer.train(arguments["config"], arguments["workdir"])


if __name__ == "__main__":
    address, config, workdir = sys.argv[1:]
    ray.init(address)
    JaxTrainer(
        train,
        train_loop_config={"config": config, "workdir": workdir},
        scaling_config=ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),  # type: ignore[arg-type]
        run_config=RunConfig(storage_path=f"{workdir}-ray"),  # type: ignore[arg-type]
    ).fit()
