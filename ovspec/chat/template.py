"""A model's chat template.

A template skips whatever it does not expect, and says nothing. So each conversation is first
rendered with a marker in place of each message's text, to see that all of them come through.
"""

import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import jinja2
from jinja2 import meta

from ovspec.chat.image_parts import IMAGE_MARK, as_template_parts, image_mark
from ovspec.chat.messages import Message
from ovspec.chat.rephrasing import rephrasings
from ovspec.chat.template_sandbox import TemplateSandbox, TooMuchWorkError, render_within_limit
from ovspec.errors import ContextLengthError, InputError, ModelError
from ovspec.utils.files import read_optional_json, read_text

# Where a rendered conversation stops: where the assistant starts to answer, after its last message, or inside that.
Ending = Literal["new_turn", "closed_turn", "open_turn"]

_RESERVED = frozenset({"messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token"})
_MARKER = f"m{secrets.token_hex(6)}x"  # secret, so that no user's text can pass for it
_NUMBERED_MARKER = re.compile(rf"{_MARKER}(\d+)x")

# Sample messages, from whose rendering a template's ways are learnt.
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": "Hi", "reasoning_content": ""}
CALL_ARGUMENT = "wordsofcall"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": CALL_ARGUMENT}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "1", "tool_call_id": _CALL["id"], "name": "f"}
# For each role: a message, with those that usually stand before and after it.
_SAMPLES: dict[str, tuple[list[Message], Message, list[Message]]] = {
    "user": ([], QUESTION, []),
    "system": ([], {"role": "system"}, [QUESTION]),
    "assistant": ([QUESTION], ANSWER, [QUESTION]),
    "tool": ([QUESTION, CALLING], _RESULT, []),
}

logger = logging.getLogger(__name__)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = TemplateSandbox(named_tokens)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template is broken: {error}. Use --raw to go without it.") from None
        self.source = source
        self._has_warned = False
        self.switches = meta.find_undeclared_variables(environment.parse(source)) - _RESERVED

    @classmethod
    def load(cls, folder: Path, config: Mapping[str, Any]) -> "ChatTemplate | None":
        """`config` is the tokenizer's."""
        file = folder / "chat_template.jinja"
        source = read_text(file) if file.is_file() else config.get("chat_template")
        source = source or read_optional_json(folder / "chat_template.json").get("chat_template")
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        if not source:
            return None
        named_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(source, named_tokens)

    def render(self, messages: Sequence[Message], switches: Mapping[str, Any], ending: Ending = "new_turn") -> str:
        """A text that holds every message and tool. Messages are rephrased if the template needs it."""
        for name, value in switches.items():
            # A model that never thinks already does what `enable_thinking=False` asks.
            if name not in self.switches and (name, value) != ("enable_thinking", False):
                known = ", ".join(sorted(self.switches)) or "none"
                raise InputError(f"This model's chat template has no switch {name!r} (it has: {known}). Leave it out.")
        try:
            phrased = self._phrased_to_show(messages, switches, ending)
            if ending == "open_turn":
                text = self._render_open_turn(phrased, switches)
            else:
                text = self._render(phrased, switches, ending)
        except TooMuchWorkError:
            raise ContextLengthError(
                f"The model's chat template takes too long over these {len(messages)} messages. Drop the oldest."
            ) from None
        _check_tools_shown(switches.get("tools"), text)
        return text

    def sample(self, messages: Sequence[Message], ending: Ending, switches: Mapping[str, Any] | None = None) -> str:
        """For learning the template's ways: nothing is rephrased, and a refusal gives no text."""
        try:
            return self._render(messages, switches or {}, ending)
        except (InputError, TooMuchWorkError):
            return ""

    def _phrased_to_show(
        self, messages: Sequence[Message], switches: Mapping[str, Any], ending: Ending
    ) -> Sequence[Message]:
        """The messages as they are if the template shows them all, or else with the fewest changes."""
        lost = self._lost(messages, switches, ending)
        if lost == []:
            return messages
        best = messages
        for rephrased in rephrasings(messages):
            still_lost = self._lost(rephrased, switches, ending)
            if still_lost == []:
                return rephrased
            if still_lost is not None and (lost is None or len(still_lost) < len(lost)):
                best, lost = rephrased, still_lost
        for message in lost or ():
            self._report_lost(message)
        return best

    def _lost(self, messages: Sequence[Message], switches: Mapping[str, Any], ending: Ending) -> list[Message] | None:
        """The messages whose text the template leaves out, or None if it refuses the conversation."""
        needed = {number for number, message in enumerate(messages) if self._must_show(message)}
        marked = [
            {**message, "content": f"{_MARKER}{number}x"} if number in needed else message
            for number, message in enumerate(messages)
        ]
        try:
            text = self._render(marked, switches, ending)
        except InputError:
            return None
        shown = set(map(int, _NUMBERED_MARKER.findall(text)))
        return [messages[number] for number in sorted(needed - shown)]

    def _must_show(self, message: Message) -> bool:
        # gpt-oss's template takes the words beside a call for reasoning, and rightly drops the old ones.
        if "tool_calls" in message and self._shows_words_beside_calls:
            return False
        content = message.get("content")
        return isinstance(content, str) and bool(content.strip())

    @cached_property
    def _shows_words_beside_calls(self) -> bool:
        return _MARKER in self.sample([QUESTION, CALLING | {"content": _MARKER}, _RESULT], "new_turn")

    def _report_lost(self, message: Message) -> None:
        if "tool_calls" not in message:
            raise InputError(
                f"The model's chat template would leave out a {message['role']} message of this conversation. "
                "Put its text in the last user message, or use --raw."
            )
        # The model was trained without such words, and refusing them would stop an agent for good.
        if not self._has_warned:
            self._has_warned = True
            logger.warning("This model's chat template leaves out what the assistant said beside a tool call.")

    def _render_open_turn(self, messages: Sequence[Message], switches: Mapping[str, Any]) -> str:
        last = {**messages[-1], "content": messages[-1]["content"] + _MARKER}
        text, found, _ = self._render([*messages[:-1], last], switches, "open_turn").partition(_MARKER)
        if not found:
            raise InputError("The model's chat template leaves out the last message, so it cannot be continued.")
        return text

    def _render(self, messages: Sequence[Message], switches: Mapping[str, Any], ending: Ending) -> str:
        shown = _with_parts(messages, self._roles_with_parts)
        for index, message in enumerate(messages):
            if message["role"] == "user" and IMAGE_MARK.search(str(message["content"])) and self._shows_images:
                shown[index] = {**message, "content": as_template_parts(message["content"])}
        return self._run(shown, switches, add_generation_prompt=ending == "new_turn")

    @cached_property
    def _shows_images(self) -> bool:
        """Otherwise their marks stay in the text."""
        try:
            plain, with_image = (
                self._run([QUESTION | {"content": as_template_parts(text)}], {}, add_generation_prompt=True)
                for text in (_MARKER, _MARKER + image_mark(0))
            )
        except InputError:
            return False
        return _MARKER in plain and len(with_image) > len(plain) and "'type'" not in plain  # as a printed list has

    def _run(self, messages: list[Message], switches: Mapping[str, Any], *, add_generation_prompt: bool) -> str:
        variables = {**switches, "add_generation_prompt": add_generation_prompt}
        try:
            return render_within_limit(self._template, messages, variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise InputError(f"The model's chat template refused these messages: {error}") from None

    @cached_property
    def _roles_with_parts(self) -> frozenset[str]:
        """Those whose content the template reads only as a list of parts, as vision models' do."""
        roles: frozenset[str] = frozenset()
        for role in _SAMPLES:
            if not self._shows(role, roles) and self._shows(role, roles | {role}):
                roles |= {role}
        return roles

    def _shows(self, role: str, roles_with_parts: frozenset[str]) -> bool:
        before, message, after = _SAMPLES[role]
        messages = _with_parts([*before, {**message, "content": _MARKER}, *after], roles_with_parts)
        try:
            return _MARKER in self._run(messages, {}, add_generation_prompt=True)
        except InputError:
            return False


def _with_parts(messages: Sequence[Message], roles: frozenset[str]) -> list[Message]:
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]} if message["role"] in roles else message
        for message in messages
    ]


def _check_tools_shown(tools: Any, text: str) -> None:
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"name": str(name)}} if name not in text:
                raise InputError(
                    f"The model's chat template would leave out the tool {name}. "
                    "Use tool_format generic, which lists the tools in the system message."
                )
