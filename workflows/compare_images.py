"""Race ovspec's server against llama.cpp's on pictures, through the same route and in turns.

    python workflows/compare_images.py LLAMA_SERVER MODEL.gguf MMPROJ.gguf... --model MODEL... [--peer-flags FLAGS]...

Each round draws a new page of text, asks for its transcription, and then asks a second question about it.
Every mmproj file runs with every set of flags.
"""

import argparse
import base64
import io
import json
import random
import shlex
import statistics
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from http_peers import server_urls
from PIL import Image, ImageDraw, ImageFont

from ovspec.backends.kernels.threads import default_thread_count
from ovspec.text.prompt_file import read_prompts
from ovspec.utils.files import shipped

_QUESTIONS = ("Transcribe the text in this image.", "What is this text about?")
_MOST_TOKENS = 160
_LINE_CHARACTERS = 90
_LINE_HEIGHT = 26
_PAGE_WIDTH = 1024


class Timing(NamedTuple):
    first_seconds: float
    tokens_per_second: float
    prompt_tokens: int
    text: str


def page(seed: int, lines: int) -> str:
    """As a data URL. Its text is the built-in prompts, shuffled."""
    texts = [entry.prompt for entry in read_prompts(shipped("eval-prompts.jsonl")) if isinstance(entry.prompt, str)]
    random.Random(seed).shuffle(texts)
    image = Image.new("RGB", (_PAGE_WIDTH, (lines + 1) * _LINE_HEIGHT), "white")
    for number, line in enumerate(textwrap.wrap(" ".join(texts), _LINE_CHARACTERS)[:lines]):
        place = _LINE_HEIGHT, (number + 0.5) * _LINE_HEIGHT
        ImageDraw.Draw(image).text(place, line, "black", ImageFont.load_default(20))
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode("ascii")


def ask(url: str, image: str, question: str, max_tokens: int) -> Timing:
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    body = {"model": "any", "messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    text = ""
    times = []
    started = time.perf_counter()
    with build_opener(ProxyHandler({})).open(request) as response:
        for line in filter(lambda line: line.startswith(b"data: {"), response):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise SystemExit(f"{url} failed: {chunk['error']}")
            if piece := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
                text += piece
                times.append(time.perf_counter() - started)
    usage = chunk["usage"]
    speed = (usage["completion_tokens"] - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    return Timing(times[0], speed, usage["prompt_tokens"], text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", required=True, help="for ovspec")
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("gguf", type=Path)
    parser.add_argument("mmproj", type=Path, nargs="+")
    parser.add_argument("--peer-flags", action="append", default=[])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--lines", type=int, default=8, help="of text on a page. With 8, SmolVLM reads five tiles")
    args = parser.parse_args()

    commands: dict[str, list[object]] = {
        f"ovspec {model}": [sys.executable, "-m", "ovspec", "serve", model] for model in args.model
    }
    peer = [args.llama_server, "--model", args.gguf, "--threads", default_thread_count(), "--parallel", 1, "--offline"]
    for mmproj in args.mmproj:
        for flags in args.peer_flags or [""]:
            commands[f"llama.cpp {mmproj.name} {flags}"] = [*peer, "--mmproj", mmproj, *shlex.split(flags)]
    rounds: dict[str, list[tuple[Timing, Timing]]] = {label: [] for label in commands}
    with server_urls(commands) as urls:
        for model in args.model:  # llama.cpp loads and warms its tower as it starts
            ask(urls[f"ovspec {model}"], page(-1, 1), _QUESTIONS[0], 2)
        for seed in args.seeds:
            image = page(seed, args.lines)
            for label, url in urls.items():
                first, second = (ask(url, image, question, _MOST_TOKENS) for question in _QUESTIONS)
                rounds[label].append((first, second))
                print(label, first, f"then {second.first_seconds:.3f} s", file=sys.stderr, flush=True)

    print("| | Prompt tokens | First token, s | Tokens/s | Second question's first token, s |\n|---|---|---|---|---|")
    for label, timings in rounds.items():
        first_seconds = statistics.median(first.first_seconds for first, _ in timings)
        speed = statistics.median(first.tokens_per_second for first, _ in timings)
        again = statistics.median(second.first_seconds for _, second in timings)
        print(f"| {label} | {timings[0][0].prompt_tokens} | {first_seconds:.2f} | {speed:.0f} | {again:.3f} |")


if __name__ == "__main__":
    main()
