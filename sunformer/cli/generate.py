"""usage: sunformer generate --model=M --prompt=TEXT [--chat] [--max_new_tokens=64]
       sunformer generate --model=M --chat [--max_new_tokens=512]

Prints the continuation alone, as it comes. With --chat, the prompt is a user's turn in the
tokenizer's chat template. With no prompt, each line that you type is one, until Ctrl-D.

<model>
<policy>
  --template=TEXT      what is made of the prompt. The default is the training's; '{text}' is none
<search>
"""

import sys
from collections.abc import Sequence

from sunformer.cli.shared import Flags
from sunformer.data.templates import TEXT
from sunformer.errors import UserError
from sunformer.files import harmless
from sunformer.inference.chat import Chat
from sunformer.inference.generation import generate
from sunformer.inference.model import load_model

_REPLY_TOKENS = 512


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model").text("prompt", "template").switch("chat").with_search(64)
    given = flags.parse(arguments)
    if given.prompt is None and not given.chat:
        raise UserError("give a --prompt, or --chat alone to type the turns of a chat")
    if given.chat and given.template not in (None, TEXT):
        raise UserError("--chat uses the tokenizer's chat template alone; drop --template")
    model = load_model(given.model, policy=given.policy)
    if given.prompt is None:
        given.set_default("max_new_tokens", _REPLY_TOKENS)
        return _converse(Chat(model, **flags.search()))
    prompt = [{"role": "user", "content": given.prompt}] if given.chat else given.prompt
    generate(
        model,
        prompt,
        template=given.template,
        on_text=lambda _, text: _show(text),
        **flags.search(),
    )
    return print()


def _show(text: str) -> None:
    if sys.stdout.isatty():
        text = harmless(text)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def _converse(chat: Chat) -> None:
    while True:
        print("> " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        if said := line.decode(sys.stdin.encoding, "surrogateescape").lstrip("\ufeff").strip():
            try:
                chat.reply(said, _show)
            except UserError as error:
                print(f"sunformer: {harmless(str(error))}", file=sys.stderr)
            print(flush=True)
