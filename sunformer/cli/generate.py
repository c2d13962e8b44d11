"""usage: sunformer generate --model=M --prompt=TEXT [--chat] [--max_new_tokens=64]
       sunformer generate --model=M --chat [--max_new_tokens=512]

Prints the continuation alone, as it comes. With --chat, the prompt is a user's turn in the
tokenizer's chat template. With no prompt, each line that you type is one, until Ctrl-D.

<model>
<policy>
  --template=TEXT      what is made of the prompt. The default is the training's; '{text}' is none
  --tools=FILE         for a chat: a JSON list with the schema of each function that it may call
  --chat_template_kwargs='{"enable_thinking": false}'
                       the chat template's own variables
  --logprobs           prints JSON instead: the `text`, its `tokens` and their `logprobs`
<search>
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sunformer.cli.shared import Flags
from sunformer.data.templates import TEXT
from sunformer.errors import UserError
from sunformer.files import decode_file, harmless
from sunformer.inference.chat import Chat
from sunformer.inference.generation import generate
from sunformer.inference.model import load_model

_REPLY_TOKENS = 512


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model").text("prompt", "template").switch("chat").with_search(64)
    given = flags.text("tools", "chat_template_kwargs").switch("logprobs").parse(arguments)
    if given.prompt is None and not given.chat:
        raise UserError("give a --prompt, or --chat alone to type the turns of a chat")
    if given.chat and given.template not in (None, TEXT):
        raise UserError("--chat uses the tokenizer's chat template alone; drop --template")
    if given.logprobs and given.prompt is None:
        raise UserError("--logprobs needs a --prompt")
    tools = given.tools and _parsed(decode_file(Path(given.tools).expanduser()), "--tools")
    variables = given.chat_template_kwargs
    variables = variables and _parsed(variables, "--chat_template_kwargs")
    model = load_model(given.model, policy=given.policy)
    if given.prompt is None:
        given.set_default("max_new_tokens", _REPLY_TOKENS)
        return _converse(Chat(model, tools, variables, **flags.search()))
    prompt = [{"role": "user", "content": given.prompt}] if given.chat else given.prompt
    result = generate(
        model,
        prompt,
        template=given.template,
        tools=tools,
        chat_template_kwargs=variables,
        logprobs=given.logprobs,
        on_text=None if given.logprobs else lambda _, text: _show(text),
        **flags.search(),
    )
    return print(json.dumps(result._asdict()) if given.logprobs else "")


def _parsed(text: str, flag: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{flag} must be JSON: {error}") from None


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
