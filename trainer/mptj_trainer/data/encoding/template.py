"""Rendering a chat with the tokenizer's template, and finding the assistant's words in it.

Few templates mark what the assistant generates, and many render a turn differently once another
follows it. So a reply is found by rendering the whole chat again with a placeholder for that reply:
what the two renderings don't share is the reply.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase

from mptj_api.errors import BadInputError
from mptj_trainer.data.findings import RecordError, Unusable
from mptj_trainer.data.records.contents import Chat
from mptj_trainer.data.records.messages import ChatMessage

MAX_CHAT_CHARACTERS = 2**22

_PLACEHOLDER = "mptj7f3c9a1ereply"
_STAND_IN = {"role": "assistant", "content": _PLACEHOLDER}
_CLOCK = re.compile(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""")
_TODAY = date(2025, 1, 1)
_NO_TEMPLATE = (
    "this is a chat, and the tokenizer has no chat template, as is usual for a base model. Start "
    "from an instruct model, or set data.chatTemplate, for example to "
    '"{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}'
    '{% if add_generation_prompt %}assistant:{% endif %}".'
)


@dataclass(frozen=True)
class Rendered:
    """Text of which only some spans of characters are trained."""

    text: str
    spans: list[tuple[int, int]]
    needs_bos: bool = False
    needs_eos: bool = False
    notes: list[str] = field(default_factory=list)


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that end generation: EOS, and the one with which the template ends a reply."""
    ids = [tokenizer.eos_token_id]
    with suppress(RecordError, BadInputError):
        ids.append(Template(tokenizer).end_of_turn)
    return list(dict.fromkeys(token for token in ids if token is not None))


class Template:
    """A chat template, and what it puts around a reply."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.chat_template:
            raise RecordError(_NO_TEMPLATE)
        self._tokenizer = tokenizer
        added = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
        options = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
        self._marker = re.compile(rf"\s*({options})")

        prompt, before, after = self._probe()
        # What the model itself must write ahead of its words, such as an empty thought.
        self._lead = before[len(prompt) :] if before.startswith(prompt) else ""
        marker = self._marker.search(after)
        self._closing = after[: marker.end()] if marker else after
        self.end_of_turn: int | None = added[marker[1]] if marker else None

    def render(self, chat: Chat) -> Rendered:
        replies = [index for index, message in enumerate(chat.messages) if _trained(message)]
        if not replies:
            raise Unusable("the chat has no assistant reply to train on")
        text = self._apply(chat.messages, chat.tools)
        if len(text) > MAX_CHAT_CHARACTERS:
            raise Unusable(f"the chat is longer than {MAX_CHAT_CHARACTERS:,} characters")
        spans = [self._span(chat, index, text) for index in replies]
        for index, (start, end) in zip(replies, spans, strict=True):
            calls = chat.messages[index].get("tool_calls", ())
            if not all(call["function"]["name"] in text[start:end] for call in calls):
                raise Unusable(
                    "the reply is a function call, which the chat template does not render. Set "
                    "data.chatTemplate to one that renders `tool_calls`"
                )
        # With no token to end a turn, only EOS can teach the model to stop.
        needs_eos = self.end_of_turn is None and spans[-1][1] == len(text)
        return Rendered(text, spans, needs_eos=needs_eos, notes=_oddities(chat, text))

    def _probe(self) -> tuple[str, str, str]:
        """The prompt for a first reply, and the text on either side of that reply."""
        question = [{"role": "user", "content": "Hello"}]
        failure = "it leaves out the assistant's `content`"
        for opening in (question, [{"role": "system", "content": "Help"}, *question]):
            try:
                before, found, after = self._apply([*opening, _STAND_IN]).partition(_PLACEHOLDER)
                if found:
                    return self._apply(opening, prompting=True), before, after
            except Unusable as error:
                failure = str(error)
        raise BadInputError(
            f"The chat template can't render a question and its reply: {failure}. Set "
            "data.chatTemplate to Jinja that loops over `messages`, each with `role` and `content`."
        )

    def _span(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        with suppress(Unusable):
            other = self._apply([*earlier, _STAND_IN, *later], chat.tools)
            before, found, after = other.partition(_PLACEHOLDER)
            before = before.removesuffix(self._lead)
            fits = len(before) + len(after) <= len(text)
            if found and fits and text.startswith(before) and text.endswith(after):
                return len(before), len(text) - len(after) + self._closing_length(after)
        # A function call can change what surrounds it. Then go by how the chat grows.
        prompt = self._apply(earlier, chat.tools, prompting=True)
        through = self._apply(chat.messages[: index + 1], chat.tools).rstrip()
        if text.startswith(through) and through.startswith(prompt) and through != prompt:
            return len(prompt), len(through)
        raise Unusable("the chat template rewrites the chat so that a reply can't be found in it")

    def _closing_length(self, after: str) -> int:
        """How much of the text after a reply ends its turn."""
        if not after.startswith(self._closing) and (marker := self._marker.match(after)):
            return marker.end()
        return shared_length(self._closing, after)

    def _apply(
        self,
        messages: list[ChatMessage],
        tools: list[Any] | None = None,
        *,
        prompting: bool = False,
    ) -> str:
        try:
            source = _undated(self._tokenizer.get_chat_template(tools=tools or None))
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=prompting,
                tokenize=False,
                chat_template=source,
            )
        except TemplateSyntaxError as error:
            raise BadInputError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: "
                f"{error.message} Correct data.chatTemplate."
            ) from None
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise Unusable(f"the chat template refuses it ({str(error)[:200]})") from None
        return str(text)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common beginning."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


@lru_cache(maxsize=4)
def _undated(source: str) -> str:
    """The template with a fixed day for today: tokens must not depend on when they were made."""
    return _CLOCK.sub(lambda call: repr(_TODAY.strftime(call[2])), source)


def _trained(message: ChatMessage) -> bool:
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(said) and message.get("weight", 1) != 0


def _oddities(chat: Chat, text: str) -> list[str]:
    missing = {
        f"{message['role']} messages"
        for message in chat.messages
        if message["role"] in ("system", "user") and message["content"].strip() not in text
    }
    if any(tool["function"]["name"] not in text for tool in chat.tools):
        missing.add("the list of tools")
    notes = [f"the chat template leaves out or alters {what}" for what in sorted(missing)]
    if any(m["role"] == "user" and not m["content"].strip() for m in chat.messages):
        notes.append("a user message is empty")
    return notes
