"""A task of your own: predict how a crowd's votes on a text are shared among three answers.

python examples/own_task.py [WORKDIR]
PYTHONPATH=examples sunformer eval --model=WORKDIR/run --data=WORKDIR/votes.csv
"""

import sys
from pathlib import Path

import jax
import optax

import sunformer


class Votes(sunformer.LabelTask):
    text_column = "comment"
    columns = outputs = ("agree", "unsure", "disagree")  # of the data, and of the head

    def target(self, record):
        votes = [float(record.columns[name]) for name in self.columns]
        return [x / sum(votes) for x in votes]

    def losses(self, logits, targets):
        return optax.softmax_cross_entropy(logits, targets)

    def evaluate(self, logits, targets):
        return {"share_error": abs(jax.nn.softmax(logits) - targets).mean()}

    def answer(self, logits, labels):
        return dict(zip(labels, jax.nn.softmax(logits).tolist(), strict=True))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # for the tensor axis
    folder = Path(sys.argv[1] if sys.argv[1:] else "runs/votes")
    folder.mkdir(parents=True, exist_ok=True)
    votes = {"brilliant": "8,1,1", "fine, I suppose": "3,5,2", "nonsense": "0,2,8"}
    rows = [f'"Point {n} is {word}",{x}' for n in range(60) for word, x in votes.items()]
    data = folder / "votes.csv"
    data.write_text("\n".join(["comment,agree,unsure,disagree", *rows]))

    settings = {
        "task": "own_task:Votes",  # by its module, so that commands can import it
        "model.pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "data.path": str(data),
        "mesh.tensor": 2,
        "train.steps": 40,
        "optimizer.learning_rate": 1e-4,
    }
    sunformer.train("finetune", folder / "run", overrides=settings)
    sunformer.predict(folder / "run", data, folder / "shares.csv")
    metrics = sunformer.evaluate(folder / "run", data)
    print(metrics)
    assert metrics["share_error"] < 0.1  # equal shares would give 0.26
