"""AdamW with clipping, warm-up and cosine decay."""

import jax
import optax

from sunformer.train.config import Config


def learning_rate(config: Config) -> optax.Schedule:
    peak, steps = config.optimizer.learning_rate, config.train.steps
    warmup = min(config.optimizer.warmup_steps, steps // 10)
    return optax.warmup_cosine_decay_schedule(
        init_value=peak / (warmup + 1),  # so that the first step is not wasted
        peak_value=peak,
        warmup_steps=warmup,
        decay_steps=steps,
        end_value=peak * config.optimizer.final_fraction,
    )


def make_optimizer(config: Config) -> optax.GradientTransformationExtraArgs:
    settings = config.optimizer
    adamw = optax.adamw(
        learning_rate(config),
        b1=settings.beta1,
        b2=settings.beta2,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda x: x.ndim >= 2, params),  # no gains or biases
    )
    limit = settings.max_grad_norm
    return optax.chain(optax.clip_by_global_norm(limit) if limit else optax.identity(), adamw)
