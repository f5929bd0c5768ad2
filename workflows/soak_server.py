"""Send `ovspec serve` a long mix of requests in every dialect, some malformed and some abandoned.

    python workflows/soak_server.py [--requests N] [--memory-gb GB] -- MODEL... [OPTIONS OF OVSPEC SERVE]

It fails on a 5xx or a traceback, if a greedy answer differs from the one given alone, if no model was evicted, or if
requests, KV blocks, files, threads or memory pile up. --memory-gb is `ulimit -d`, which only Linux has.
"""

import argparse
import contextlib
import copy
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

JUNK: tuple[Any, ...] = (
    None,
    True,
    -1,
    1.5,
    10**30,
    float("nan"),
    "",
    "x",
    "\ud800",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": []},
)

_CLIENTS = 12
_ROUNDS = 4  # what the server holds is read after each
_BURST = 25  # requests in a row that are mostly for one model, as an agent's or an indexer's are
_STRAY_SHARE = 0.04  # of a burst, for other models
_MALFORMED_SHARE = 0.2
_ABANDONED_SHARE = 0.15
_MOST_PATIENCE = 0.3  # seconds that a client waits before it abandons
_TIMEOUT = 600
_ANSWER_TOKENS = 12
_SHOWN_FAULTS = 10
_QUESTIONS = (
    "Name three colours.",
    "Wie sp\u00e4t ist es? \U0001f642",
    "Repeat this: one, two, three, one, two, three.",
)
_ANSWER_KEYS = ("content", "text", "arguments", "delta", "partial_json", "embedding", "relevance_score")
_MOST_GROWTH = {"threads": 16, "files": 4, "MB": 100}  # from the first round to the last. Thread pools fill slowly

Json = dict[str, Any]
Place = tuple[Any, ...]  # the keys and indices that lead to a value


class Request(NamedTuple):
    path: str
    data: bytes


def bodies_for(question: str) -> Iterator[tuple[str, Json]]:
    """Every route that takes a body. A model that lacks a route refuses it."""
    greedy = {"temperature": 0, "max_tokens": _ANSWER_TOKENS}
    asked = {"role": "user", "content": [{"type": "text", "text": question}]}
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": "weather", "parameters": schema}
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": "Rain"}
    namespace = {"type": "namespace", "name": "city", "tools": [{"type": "function", **function}]}
    custom = {
        "type": "custom",
        "name": "say",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'},
    }
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Rain"}]}
    generating: list[tuple[str, Json]] = [
        ("/v1/chat/completions", {"messages": [asked], "stop": ["zz"], "cache_salt": "a"}),
        ("/v1/chat/completions", {"messages": [asked], "tools": [{"type": "function", "function": function}]}),
        ("/v1/completions", {"prompt": question}),
        ("/v1/completions", {"prompt": question, "suffix": "end"}),
        ("/v1/responses", {"input": question, "instructions": "Be brief.", "truncation": "auto"}),
        ("/v1/responses", {"input": [asked, call, output], "tools": [namespace, custom, {"type": "web_search"}]}),
        ("/v1/messages", {"messages": [asked], "system": "Be brief.", "thinking": {"type": "adaptive"}}),
        ("/v1/messages", {"messages": [asked, use, result], "tools": [{"name": "weather", "input_schema": schema}]}),
        ("/infill", {"input_prefix": question, "input_suffix": "", "input_extra": [{"filename": "a", "text": "b"}]}),
    ]
    for path, body in generating:
        yield path, body | greedy
        yield path, body | greedy | {"stream": True}
    yield "/v1/completions", {"prompt": [[5, 6, 7], [8, 9]], "echo": True, "logprobs": 1, "max_tokens": 0}
    yield "/v1/messages/count_tokens", {"messages": [asked]}
    yield "/v1/embeddings", {"input": [question, question * 3], "dimensions": 16, "truncate": True}
    yield "/v1/embeddings", {"input": [question] * 40, "encoding_format": "base64"}
    yield "/v1/rerank", {"query": question, "documents": ["Red.", {"text": "At noon."}, question], "top_n": 2}


def places_in(value: Any, place: Place = ()) -> Iterator[Place]:
    children = value.items() if isinstance(value, dict) else enumerate(value[:3]) if isinstance(value, list) else ()
    for key, child in children:
        yield (*place, key)
        yield from places_in(child, (*place, key))


def with_junk(body: Json, place: Place, junk: Any) -> Json:
    changed = copy.deepcopy(body)
    holder = changed
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = junk
    return changed


def malformed(request: Request, chance: random.Random) -> Request:
    if chance.random() < 0.2:
        return Request(request.path, request.data[: chance.randrange(len(request.data))])
    body = json.loads(request.data)
    body = with_junk(body, chance.choice(list(places_in(body))), chance.choice(JUNK))
    return Request(request.path, json.dumps(body).encode("ascii"))


def answer_in(text: str) -> dict[str, str]:
    """Without ids, times and counts, and however a stream was cut into events."""
    found = dict.fromkeys(_ANSWER_KEYS, "")

    def note(members: Json) -> Json:
        for key in found.keys() & members.keys():
            if key == "embedding" or isinstance(members[key], str | float):
                found[key] += str(members[key])
        return members

    for document in re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE):
        json.loads(document, object_hook=note)
    return found


@dataclass(frozen=True)
class Client:
    port: int

    def send(self, path: str, data: bytes | None = None) -> tuple[int, str]:
        """A stream that fails after it has begun counts as a 500."""
        with self._connection() as connection:
            connection.request("GET" if data is None else "POST", path, data)
            response = connection.getresponse()
            text = response.read().decode("utf-8")
        return 500 if re.search(r':"(server|api)_error"', text) else response.status, text

    def abandon(self, request: Request, seconds: float) -> None:
        with self._connection() as connection:
            connection.request("POST", *request)
            time.sleep(seconds)

    def metric(self, name: str) -> float:
        (value,) = re.findall(rf"^ovspec_{name} (\S+)", self.send("/metrics")[1], re.MULTILINE)
        return float(value)

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + _TIMEOUT
        while self.metric("requests_pending"):
            if time.monotonic() > deadline:
                raise TimeoutError("Some requests never ended.")
            time.sleep(0.05)

    def _connection(self) -> "contextlib.closing[http.client.HTTPConnection]":
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=_TIMEOUT))


class Soak:
    def __init__(self, client: Client, questions: Sequence[str]) -> None:
        """Asks each model every request, one at a time, and keeps the answers of those that it takes."""
        self.faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self._client = client
        self._chance = random.Random(0)
        self._alone: dict[Request, dict[str, str]] = {}
        self._by_model: list[list[Request]] = []
        for card in json.loads(client.send("/v1/models")[1])["data"]:
            self._by_model.append([])
            for path, body in (entry for question in questions for entry in bodies_for(question)):
                request = Request(path, json.dumps(body | {"model": card["id"]}).encode("ascii"))
                if (text := self._checked(request)) is not None:
                    self._alone[request] = answer_in(text)
                    self._by_model[-1].append(request)
        self.counts.clear()

    def run(self, num_requests: int) -> None:
        """It ends with the first model loaded last, so that what the server holds can be compared."""
        chance = self._chance
        with ThreadPoolExecutor(_CLIENTS) as pool:
            sent = []
            for index in range(num_requests):
                if index % _BURST == 0:
                    usual = chance.choice(self._by_model)
                request = chance.choice(chance.choice(self._by_model) if chance.random() < _STRAY_SHARE else usual)
                draw = chance.random()
                if draw < _MALFORMED_SHARE:
                    self.counts["malformed"] += 1
                    sent.append(pool.submit(self._send_malformed, malformed(request, chance)))
                elif draw < _MALFORMED_SHARE + _ABANDONED_SHARE:
                    self.counts["abandoned"] += 1
                    sent.append(pool.submit(self._client.abandon, request, chance.uniform(0, _MOST_PATIENCE)))
                else:
                    self.counts["compared"] += 1
                    sent.append(pool.submit(self._compare, request))
        for future in sent:
            future.result()
        self._client.wait_until_idle()
        if blocks := self._client.metric("kv_blocks_in_use"):
            self.faults.append(f"{blocks:.0f} KV blocks are held by no request")
        for requests in reversed(self._by_model):
            self._compare(requests[0])

    def _checked(self, request: Request) -> str | None:
        """The response, unless it is an error."""
        status, text = self._client.send(*request)
        if status >= 500:
            self.faults.append(f"{status} for {request}: {text[-300:]}")
        return text if status == 200 else None

    def _send_malformed(self, request: Request) -> None:
        self._checked(request)

    def _compare(self, request: Request) -> None:
        text = self._checked(request)
        if text is None or answer_in(text) != self._alone[request]:
            self.faults.append(f"Another answer than alone for {request}: {text!s:.300}")


@contextlib.contextmanager
def started(arguments: list[str], memory_gb: float | None, log: Path) -> Iterator[tuple[psutil.Process, Client]]:
    command = [sys.executable, "-m", "ovspec", "serve", *arguments, "--port", "0"]
    with log.open("wb") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            process = psutil.Process(server.pid)
            if memory_gb:
                process.rlimit(psutil.RLIMIT_DATA, (int(memory_gb * 1e9),) * 2)
            while not (address := re.search(rb"http://127\.0\.0\.1:(\d+)", log.read_bytes())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text(encoding="utf-8", errors="replace"))
                time.sleep(0.1)
            yield process, Client(int(address[1]))
        finally:
            server.terminate()


def held_by(process: psutil.Process) -> dict[str, int]:
    files = len(process.open_files()) + len(process.net_connections())
    return {"threads": process.num_threads(), "files": files, "MB": process.memory_info().rss // 10**6}


def soak(
    arguments: list[str], num_requests: int, memory_gb: float | None, log: Path, questions: Sequence[str] = _QUESTIONS
) -> list[str]:
    """Returns the faults."""
    with started(arguments, memory_gb, log) as (process, client):
        session = Soak(client, questions)
        held = []
        for _ in range(_ROUNDS):
            session.run(num_requests // _ROUNDS)
            held.append(held_by(process))
            evictions = client.metric("model_evictions_total")
            print(f"{dict(session.counts)}: {evictions:.0f} evictions, {held[-1]}", flush=True)
    faults = session.faults + [
        f"{name} grew" for name, most in _MOST_GROWTH.items() if held[-1][name] > held[0][name] + most
    ]
    if not evictions:
        faults.append("No model was evicted. Lower --memory-gb, or give the server --max-models")
    if b"Traceback" in log.read_bytes():
        faults.append("The log has a traceback")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="+", help="for ovspec serve")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--memory-gb", type=float)
    args = parser.parse_args()
    log = Path(tempfile.mkdtemp(prefix="ovspec-soak-")) / "server.log"
    print(f"The server's log is {log}", flush=True)
    faults = soak(args.arguments, args.requests, args.memory_gb, log)
    print(*faults[:_SHOWN_FAULTS], f"{len(faults)} faults.", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
