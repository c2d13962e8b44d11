"""Two towers that learn which caption goes with which picture of Fashion-MNIST.

The captions are constructed from the labels. It is tested with a wording that it never saw.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import sunformer
from experiments.applications.parts import Batch, Encoder, fit
from experiments.findings import Finding
from third_party.fashion_mnist import CLASSES, read

DEVICES, WIDTH, WORDS = 2, 64, 6
WORDINGS = "a photo of a {}", "one {} for sale", "this {} is grey", "a small picture of one {}"
UNSEEN = "this is a grey {}"
VOCABULARY = ["", *CLASSES, *sorted(set(" ".join(WORDINGS).split()) - {"{}"})]


def captions(wording: str) -> np.ndarray:
    """Returns the word ids (classes, WORDS) of each class's caption in that wording."""
    words = ((wording.format(name).split() + [""] * WORDS)[:WORDS] for name in CLASSES)
    return np.array([list(map(VOCABULARY.index, each)) for each in words])


def patches(pictures: jax.Array) -> jax.Array:
    return (pictures.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3) / 127.5 - 1).reshape(-1, 16, 49)


def picture_tower(outputs: int) -> Encoder:
    return Encoder(49, WIDTH, 2, outputs, nnx.Rngs(0), places=16)


class Towers(nnx.Module):
    def __init__(self) -> None:
        self.pictures = picture_tower(WIDTH)
        self.texts = Encoder(len(VOCABULARY), 32, 1, WIDTH, nnx.Rngs(1))

    def __call__(self, pictures: jax.Array, words: jax.Array) -> tuple[jax.Array, ...]:
        both = self.pictures(patches(pictures)), self.texts(jax.nn.one_hot(words, len(VOCABULARY)))
        return tuple(x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in both)


def contrastive(model: Towers, batch: Batch, context: sunformer.LossContext) -> sunformer.Loss:
    """Each picture against every device's captions, and each caption against their pictures."""
    pictures, texts = (3 * x for x in model(batch["pictures"], batch["words"]))
    pairs = (pictures, texts), (texts, pictures)
    rivals = sum(jax.nn.logsumexp(own @ context.gather(other).T, 1) for own, other in pairs) / 2
    return sunformer.Loss((rivals - (pictures * texts).sum(1)).sum(), len(texts))


def classifying(model: Encoder, batch: Batch, _: sunformer.LossContext) -> sunformer.Loss:
    logits = model(patches(batch["pictures"]))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
    return sunformer.Loss(losses.sum(), len(losses))


def run(workdir: Path, share: float, folder: Path) -> Finding:
    (pictures, labels), (unseen, truth) = read(folder, "train"), read(folder, "t10k")
    wordings = np.random.default_rng(0).integers(len(WORDINGS), size=len(labels))
    words = np.stack(list(map(captions, WORDINGS)))[wordings, labels]
    towers, classifier = Towers(), picture_tower(len(CLASSES))
    how = {"steps": round(1000 * share), "batch": 128, "devices": DEVICES}
    fit(towers, contrastive, {"pictures": pictures, "words": words}, workdir / "towers", **how)
    labelled = {"pictures": pictures, "labels": labels.astype(np.int32)}
    fit(classifier, classifying, labelled, workdir / "classifier", **how)

    seen, said = jax.jit(Towers.__call__)(towers, *map(jnp.asarray, (unseen, captions(UNSEEN))))
    nearest = np.argsort(-np.asarray(scores := said @ seen.T))[:, :100]
    logits = jax.jit(Encoder.__call__)(classifier, patches(jnp.asarray(unseen)))
    shares = {
        "zero-shot accuracy": scores.argmax(0) == truth,
        "the classifier's": logits.argmax(1) == truth,
    }
    shares["right among a caption's first 100"] = truth[nearest] == np.arange(len(CLASSES))[:, None]
    row = {name: f"{x.mean():.1%}" for name, x in shares.items()}
    finding = Finding("Pictures and captions", parts={"The test set": [row]}, results=row)
    (axes,) = finding.plot(f"What is retrieved for {UNSEEN.format('...')!r}")
    axes.imshow(np.hstack([unseen[own[:4]].reshape(-1, 28) for own in nearest]), cmap="gray_r")
    axes.set(xticks=14 + 28 * np.arange(len(CLASSES)), xticklabels=CLASSES, yticks=[])
    return finding
