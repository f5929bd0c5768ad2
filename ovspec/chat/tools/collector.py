"""Gathers what a format's parser finds into calls, and into the deltas that stream them."""

import json
from collections.abc import Sequence

from ovspec.chat.tools.definitions import Tool, ToolCall, ToolCallDelta, new_call_id


class CallCollector:
    """It raises `ValueError` at anything that is no call."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.calls: list[ToolCall] = []  # those that are complete
        self._tools = {tool.name: tool for tool in tools}
        self._deltas: list[ToolCallDelta] = []
        self._opening: ToolCallDelta | None = None  # of the call that is being read
        self._arguments: list[str] = []
        self._num_sent = 0  # of those pieces

    def name(self, name: str) -> Tool:
        """It may come after the arguments, which then wait for it."""
        if name not in self._tools:
            raise ValueError(f"no tool is named {name}")
        self._opening = ToolCallDelta(len(self.calls), "", new_call_id(), name)
        self._deltas.append(self._opening)
        return self._tools[name]

    def write(self, piece: str) -> None:
        """The next piece of the arguments, as JSON."""
        self._arguments.append(piece)

    def finish(self) -> None:
        if not self._arguments:
            self.write("{}")
        written = "".join(self._arguments)
        arguments = json.loads(written)
        if not (self._opening and self._opening.name and self._opening.id and isinstance(arguments, dict)):
            raise ValueError("a call needs a name and arguments")
        self._send()
        self.calls.append(ToolCall(self._opening.name, arguments, self._opening.id, written))
        self._opening = None
        self._arguments = []
        self._num_sent = 0

    def take_deltas(self) -> list[ToolCallDelta]:
        self._send()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def _send(self) -> None:
        if self._opening and (piece := "".join(self._arguments[self._num_sent :])):
            self._deltas.append(ToolCallDelta(len(self.calls), piece))
            self._num_sent = len(self._arguments)
