"""Servers as cases. ovspec's and llama.cpp's get the same token ids, and are timed through the same OpenAI route."""

import json
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from ovspec.backends.kernels.threads import default_thread_count
from ovspec.bench.cases import Timing
from ovspec.bundles.bundle import Bundle
from ovspec.text.tokenizer import Tokenizer

OUR_SERVER = "server"

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.2
_SPARE_CONTEXT = 256
_open = build_opener(ProxyHandler({})).open


class ServerCase:
    def __init__(self, label: str, url: str, tokenizer: Tokenizer) -> None:
        self.label = label
        self._url = url
        self._tokenizer = tokenizer

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing:
        (prompt,) = prompts
        cold = {"cache_salt": uuid.uuid4().hex} if self.label == OUR_SERVER else {"cache_prompt": False}
        body = {"model": "any", "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": ignore_eos}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **cold}
        request = Request(
            f"{self._url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        chunks, times = [], []
        started = time.perf_counter()
        with _open(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter() - started)
                    chunks.append(json.loads(line.removeprefix(b"data: ")))
        text = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
        count = chunks[-1]["usage"]["completion_tokens"]
        arrivals = [times[0]] + [times[-1]] * (count - 1)  # a speed needs only the first and the last
        return Timing([self._tokenizer.encode(text, add_special_tokens=False)], [arrivals], times[-1])


@contextmanager
def servers(commands: Mapping[str, Sequence[object]], tokenizer: Tokenizer) -> Iterator[list[ServerCase]]:
    with server_urls(commands) as urls:
        yield [ServerCase(label, url, tokenizer) for label, url in urls.items()]


@contextmanager
def server_urls(commands: Mapping[str, Sequence[object]]) -> Iterator[dict[str, str]]:
    """By their labels. All run side by side, and an idle one uses no CPU."""
    with ExitStack() as stack:
        urls = {}
        for label, command in commands.items():
            with socket.create_server((_HOST, 0)) as free:
                port = free.getsockname()[1]
            arguments = [*map(str, command), "--host", _HOST, "--port", str(port)]
            process = stack.enter_context(subprocess.Popen(arguments, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)
            urls[label] = _wait_for(process, f"http://{_HOST}:{port}")
        yield urls


def _wait_for(process: subprocess.Popen, url: str) -> str:
    while process.poll() is None:
        try:
            _open(f"{url}/health").close()
            return url
        except OSError:
            time.sleep(_POLL_SECONDS)
    raise SystemExit(f"This did not start. Run it to see why: {subprocess.list2cmdline(process.args)}")  # type: ignore[arg-type]


def our_server(bundle: Bundle, device: str) -> list[object]:
    return [sys.executable, "-m", "ovspec", "serve", bundle.path, "--device", device]


def llama_cpp_modes(
    server: Path, gguf: Path, draft: Path | None, bundle: Bundle, longest_prompt: int, flash_attn: str
) -> dict[str, list[object]]:
    """Plain with flash attention on and off, each kind of n-gram drafts, and the same head or draft model.

    The modes with drafts get one setting of `flash_attn`, since each is a server that takes memory.
    """
    threads = default_thread_count()
    plain: list[object] = [server, "--model", gguf, "--threads", threads, "--threads-draft", threads]
    plain += ["--ctx-size", longest_prompt + _SPARE_CONTEXT, "--parallel", 1, "--cache-ram", 0, "--offline"]
    modes: dict[str, list[object]] = {
        "plain, flash attention on": ["--flash-attn", "on"],
        "plain, flash attention off": ["--flash-attn", "off"],
    }
    for kind in ("ngram-mod", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-cache"):
        modes[kind] = ["--flash-attn", flash_attn, "--spec-type", kind]
    kind = "draft-eagle3" if bundle.has_head else "draft-simple"
    for drafts, least_probability in ((1, 0), (3, 0), (4, 0.6)) if draft else ():
        settings = ["--spec-draft-n-max", drafts, "--spec-draft-p-min", least_probability]
        label = f"{kind}, {drafts} drafts, p-min {least_probability}"
        modes[label] = ["--flash-attn", flash_attn, "--spec-type", kind, "--model-draft", draft, *settings]
    return {f"llama.cpp {label}": [*plain, *flags] for label, flags in modes.items()}
