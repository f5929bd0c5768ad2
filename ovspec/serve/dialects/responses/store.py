"""Finished responses and their items, in memory, for later requests to refer to."""

import json
import threading
from collections import OrderedDict

from ovspec.serve.interface import Json, encode_json

MAX_BYTES = 64_000_000
_ENTRY_BYTES = 300  # what Python adds to each


class Store:
    """The least recently used entry goes first. Each is found only in the scope that stored it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str, str], bytes] = OrderedDict()  # as JSON, whose size is known
        self._size = 0
        self._lock = threading.Lock()

    def add(self, scope: str, response: Json, input_items: list[Json]) -> None:
        """Each response has its whole conversation, so losing an older one breaks no chain."""
        for item in response["output"]:
            self._put((scope, "item", item["id"]), item)
        self._put((scope, "response", response["id"]), {"response": response, "input": input_items})

    def item(self, scope: str, item_id: str) -> Json | None:
        return self._get((scope, "item", item_id))

    def response(self, scope: str, response_id: str) -> Json | None:
        entry = self._get((scope, "response", response_id))
        return entry and entry["response"]

    def conversation(self, scope: str, response_id: str) -> list[Json] | None:
        """Up to and with that response's output."""
        entry = self._get((scope, "response", response_id))
        return None if entry is None else entry["input"] + entry["response"]["output"]

    def remove(self, scope: str, response: Json) -> None:
        with self._lock:
            self._drop((scope, "response", response["id"]))
            for item in response["output"]:
                self._drop((scope, "item", item["id"]))

    def _put(self, key: tuple[str, str, str], value: Json) -> None:
        data = encode_json(value)
        with self._lock:
            self._entries[key] = data
            self._size += len(data) + _ENTRY_BYTES
            while self._size > MAX_BYTES:
                self._drop(next(iter(self._entries)))

    def _get(self, key: tuple[str, str, str]) -> Json | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            data = self._entries[key]
        return json.loads(data)

    def _drop(self, key: tuple[str, str, str]) -> None:
        if key in self._entries:
            self._size -= len(self._entries.pop(key)) + _ENTRY_BYTES
