"""Time a ten-turn tool conversation, and an edit with a prediction, against plain decoding.

    python workflows/measure_agent.py [-m BUNDLE] [--repeats 5]

The conversation is model-written. Each question requires a call, and then gets an answer from the call's result.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import ovspec


def _tool(name: str, description: str, **parameters: str) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text, "maxLength": 60} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city.", city="The name of the city"),
    _tool("find_trains", "Find today's trains between two cities.", origin="Where from", destination="Where to"),
    _tool("save_note", "Save a short note for the user.", text="The note"),
]
TURNS = (
    ("What is the weather in Lyon?", {"city": "Lyon", "celsius": 14, "sky": "light rain"}),
    ("And what is the weather in Marseille?", {"city": "Marseille", "celsius": 21, "sky": "sunny"}),
    ("Find me a train from Lyon to Marseille.", {"trains": [{"departs": "09:36", "arrives": "11:22", "euros": 34}]}),
    ("Save a note that my train leaves at 09:36.", {"saved": True}),
    ("What is the weather in Nice?", {"city": "Nice", "celsius": 19, "sky": "cloudy"}),
    ("Find me a train from Marseille to Nice.", {"trains": [{"departs": "14:57", "arrives": "17:37", "euros": 39}]}),
    ("Save a note that the train to Nice leaves at 14:57.", {"saved": True}),
    ("What is the weather in Genoa?", {"city": "Genoa", "celsius": 17, "sky": "windy"}),
    ("Find me a train from Nice to Genoa.", {"trains": [{"departs": "08:08", "arrives": "11:06", "euros": 26}]}),
    ("Save a note to pack an umbrella.", {"saved": True}),
)
STORY: dict[str, Any] = {
    "prompt": "Tell a story about a lighthouse.",
    "max_new_tokens": 256,
    "temperature": 0.9,
    "seed": 1,
}
OTHER_STORY = STORY | {"prompt": "Explain how bread is baked."}

Run = Callable[[], list[ovspec.Result]]


def converse(pipe: ovspec.Pipeline) -> list[ovspec.Result]:
    messages: list[dict[str, Any]] = []
    results = []
    for question, found in TURNS:
        messages.append({"role": "user", "content": question})
        calling = pipe.generate(messages, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
        messages.append(calling.message)
        messages.append({"role": "tool", "tool_call_id": calling.tool_calls[0].id, "content": json.dumps(found)})
        answer = pipe.generate(messages, tools=TOOLS, parallel_tool_calls=False, max_new_tokens=64)
        messages.append(answer.message)
        results += [calling, answer]
    return results


def with_three_edits(text: str) -> str:
    """An insertion, a deletion and a replacement."""
    words = text.split(" ")
    first, second, third = (len(words) * quarter // 4 for quarter in (1, 2, 3))
    return " ".join(
        [*words[:first], "very", *words[first:second], *words[second + 3 : third], "blue", *words[third + 1 :]]
    )


def compare(runs: dict[str, tuple[ovspec.Pipeline, Run]], repeats: int) -> dict[str, list[ovspec.Result]]:
    """In turns, each with nothing cached. Ratios are medians over the repeats, against the first of `runs`."""
    seconds: dict[str, list[float]] = {label: [] for label in runs}
    results = {}
    for _ in range(repeats):
        for label, (pipe, run) in runs.items():
            pipe.clear_cache()
            started = time.perf_counter()
            results[label] = run()
            seconds[label].append(time.perf_counter() - started)
    first = next(iter(runs))
    for label, own in results.items():
        speed_up = statistics.median(base / taken for base, taken in zip(seconds[first], seconds[label], strict=True))
        decoding = _decode_speed(own) / _decode_speed(results[first])
        is_same = [result.token_ids for result in own] == [result.token_ids for result in results[first]]
        print(
            f"  {label:28} {statistics.median(seconds[label]):6.2f} s, {speed_up:.2f}x in all, "
            f"{decoding:.2f}x decoding, "
            f"{sum(result.stats.target_passes for result in own)} passes, {'same' if is_same else 'OTHER'} text"
        )
    return results


def _decode_speed(results: list[ovspec.Result]) -> float:
    decoded = [result.stats for result in results if result.stats.target_passes]
    tokens = [stats.tokens_per_pass * stats.target_passes for stats in decoded]
    return sum(tokens) / sum(count / stats.decode_tokens_per_s for count, stats in zip(tokens, decoded, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    plain = ovspec.Pipeline(args.model, drafter="none")
    fast = ovspec.Pipeline(args.model)
    print(f"{fast.description}\nTen turns with tools")
    runs: dict[str, tuple[ovspec.Pipeline, Run]] = {
        "plain": (plain, lambda: converse(plain)),
        "ovspec": (fast, lambda: converse(fast)),
    }
    results = compare(runs, args.repeats)["ovspec"]
    known = [0, *(result.prompt_tokens + len(result.token_ids) for result in results)]
    print("  new prompt tokens:", *(r.prompt_tokens - before for r, before in zip(results, known, strict=False)))
    print("  prefilled:        ", *(r.prompt_tokens - r.stats.cached_prompt_tokens for r in results))

    def tell(pipe: ovspec.Pipeline, prediction: str | None = None) -> tuple[ovspec.Pipeline, Run]:
        return pipe, lambda: [pipe.generate(**STORY, prediction=prediction)]

    edited, wrong = with_three_edits(tell(fast)[1]()[0].text), fast.generate(**OTHER_STORY).text
    print("A prediction with three edits")
    compare({"plain": tell(plain), "no prediction": tell(fast), "the prediction": tell(fast, edited)}, args.repeats)
    print("A wrong prediction")
    compare({"no prediction": tell(fast), "the prediction": tell(fast, wrong)}, 4 * args.repeats)


if __name__ == "__main__":
    main()
