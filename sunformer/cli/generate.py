"""usage: sunformer generate --model=M --prompt=TEXT [--chat] [--max_new_tokens=64]

Prints the continuation alone, as it comes. With --chat, the prompt is a user's turn in the
tokenizer's chat template.
"""

import sys
from collections.abc import Sequence

from sunformer.cli.shared import MODEL_HELP, POLICY_HELP, SEARCH_HELP, Flags
from sunformer.files import harmless
from sunformer.infer.generation import generate
from sunformer.infer.loading import load_model


def describe() -> str:
    return f"{__doc__}\n{MODEL_HELP}{POLICY_HELP}{SEARCH_HELP}"


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "prompt").switch("chat").with_search(64)
    given = flags.parse(arguments)

    def show(_: int, text: str) -> None:
        text, encoding = harmless(text) if sys.stdout.isatty() else text, sys.stdout.encoding
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)

    prompt = [{"role": "user", "content": given.prompt}] if given.chat else given.prompt
    generate(load_model(given.model, policy=given.policy), prompt, on_text=show, **flags.search())
    print()
