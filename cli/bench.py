"""`ovspec bench`."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ovspec.errors import InputError
from ovspec.pipelines.options import RunOptions
from ovspec.text.prompt_file import FilePrompt, built_in_prompts, read_prompts
from ovspec.utils.validation import check_choice, check_integer

from . import terminal
from .options import RUN, Keywords, draft_length, integers, run_keywords, with_options

if TYPE_CHECKING:
    from ovspec.bench.benchmark import BenchPrompt

    from .preflight import Preflight

_PLOT_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def rewrite_arguments(arguments: list[str], known: set[str], takes_value: set[str]) -> list[str]:
    """Refuse unknown flags by name, before the parser reads `-mc` as `-m c`; and join the numbers after `-pi`."""
    rewritten: list[str] = []
    for argument in arguments:
        if rewritten and rewritten[-1] in takes_value:
            rewritten.append(argument)
        elif len(rewritten) > 1 and rewritten[-2] in ("-pi", "--prompt_index") and argument.isdecimal():
            rewritten[-1] += f",{argument}"
        elif argument.startswith("-") and (flag := argument.partition("=")[0]) not in known:
            raise InputError(
                f"`ovspec bench` does not take {flag}. Leave it out; `ovspec bench --help` lists what it takes."
            )
        else:
            rewritten.append(argument)
    return rewritten


def _llm_bench(*flags: str, metavar: str | None = None, text: str, min: int | None = None) -> object:
    return Option(*flags, metavar=metavar, help=text, min=min, rich_help_panel="llm_bench's flags")


@with_options(run=RUN)
def bench(
    run: Keywords,
    prompt: Annotated[str | None, _llm_bench("-p", "--prompt", metavar="TEXT", text="One prompt.")] = None,
    prompt_file: Annotated[
        Path | None,
        _llm_bench("-pf", "--prompt_file", "--prompt-file", metavar="FILE", text="Default: a built-in set."),
    ] = None,
    prompt_index: Annotated[
        str | None, _llm_bench("-pi", "--prompt_index", metavar="N...", text="Only these, from 0.")
    ] = None,
    iterations: Annotated[
        int, _llm_bench("-n", "--num_iters", metavar="N", min=0, text="Iterations after the warm-up.")
    ] = 0,
    new_tokens: Annotated[
        int | None,
        _llm_bench("-ic", "--infer_count", metavar="N", min=1, text="New tokens: 512, or 128 for the built-in set."),
    ] = None,
    batch_size: Annotated[
        int, _llm_bench("-bs", "--batch_size", metavar="N", min=1, text="Copies of each prompt at once.")
    ] = 1,
    seed: Annotated[
        int, _llm_bench("-s", "--seed", metavar="N", min=0, text="Seeds the order in which runs take turns.")
    ] = 42,
    load_config: Annotated[
        str | None, _llm_bench("-lc", "--load_config", metavar="JSON|FILE", text="As --ov-config.")
    ] = None,
    csv_file: Annotated[Path | None, _llm_bench("-r", "--report", metavar="FILE", text="Write CSV.")] = None,
    json_file: Annotated[Path | None, _llm_bench("-rj", "--report_json", metavar="FILE", text="Write JSON.")] = None,
    text_folder: Annotated[
        Path | None, _llm_bench("-od", "--output_dir", metavar="DIR", text="Write the texts.")
    ] = None,
    chat_template: Annotated[bool, _llm_bench("--apply_chat_template", text="Always on for the built-in set.")] = False,
    draft_model: Annotated[
        str | None, _llm_bench("--draft_model", metavar="MODEL", text="A head or a small model.")
    ] = None,
    assistant_device: Annotated[
        str | None, _llm_bench("--draft_device", metavar="DEVICE", text="As --draft-device.")
    ] = None,
    assistant_tokens: Annotated[
        str | None, _llm_bench("--num_assistant_tokens", metavar="N", text="As --draft-tokens.")
    ] = None,
    concurrency: Annotated[str | None, Option(metavar="1,4,16", help="Sweep the number of requests at once.")] = None,
    stop_at_eos: Annotated[bool, Option("--stop-at-eos", help="End answers where the model does.")] = False,
    against: Annotated[str | None, Option(metavar="genai", help="Race openvino-genai too.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the result, as PNG, SVG or PDF.")] = None,
) -> None:
    """Measure speculation against plain decoding. --draft-tokens takes a list here, such as 1,2,3,auto."""
    check_choice("--against", against, ["genai"])
    for alias, name, value in (
        ("-lc", "ov_config", load_config),
        ("--draft_device", "draft_device", assistant_device),
        ("--num_assistant_tokens", "draft_tokens", assistant_tokens),
    ):
        if value is not None and run.setdefault(name, value) != value:
            raise InputError(f"{alias} is another name for --{name.replace('_', '-')}. Give one of them.")
    lengths = list(
        dict.fromkeys(draft_length(text, run.get("drafter")) for text in run.pop("draft_tokens", "auto").split(","))
    )
    if len(lengths) > 1 and ("draft_schedule" in run or run.get("drafter") == "none"):
        raise InputError("A sweep of --draft-tokens needs a drafter, and no --draft-schedule.")
    sizes = _concurrencies(concurrency, batch_size)
    entries = _entries(prompt, prompt_file, prompt_index)
    _check_outputs(csv_file, json_file, text_folder, plot)
    is_built_in = prompt is None and prompt_file is None
    chat_template = chat_template or is_built_in
    model, run = run_keywords(run)

    from ovspec.bench import benchmark, genai, llm_bench
    from ovspec.bench.loading import load_cases, open_pair

    from .bench_table import show
    from .preflight import Preflight

    for length in lengths:
        RunOptions.parse(run | {"draft_tokens": length})
    if against:
        genai.require_genai()
        device = run.get("device", "CPU")
        if (
            run.get("emulate_npu")
            or run.get("exact")
            or run.get("ov_config")
            or run.get("draft_device", device) != device
        ):
            raise InputError(
                "The peer runs on one real device, its own way. Drop --emulate-npu, --exact, -lc and --draft-device."
            )
    preflight = Preflight(model, run, {})
    raw = None if chat_template else Preflight(model, run, {"raw": True})
    prompts = [
        _encode(index, entry, raw if raw and isinstance(entry.prompt, str) else preflight) for index, entry in entries
    ]
    groups = benchmark.make_batches(prompts, batch_size, sizes)
    has_template = chat_template or not any(isinstance(entry.prompt, str) for _, entry in entries)
    workload = benchmark.Workload(groups, new_tokens or (128 if is_built_in else 512), not stop_at_eos, has_template)
    bundle = open_pair(model, draft_model, preflight.run)
    cases, setup = load_cases(bundle, preflight.run, lengths, workload, bool(against))
    runs: list[benchmark.Run] = []

    def save() -> None:
        if json_file:
            llm_bench.write_json_report(json_file, runs, setup)
        if csv_file:
            llm_bench.write_csv_report(csv_file, runs, setup)

    try:
        with terminal.progress_bar() as update:
            update(0, "Warming up")
            for done, finished in enumerate(
                benchmark.run_benchmark(cases, workload, iterations, seed, bundle.tokenizer), 1
            ):
                runs += finished
                update(done / len(groups) / (iterations + 1), f"Iteration {finished[0].iteration} of {iterations}")
                if text_folder:
                    llm_bench.write_texts(text_folder, next(r for r in finished if r.label == setup.setting), setup)
                with contextlib.suppress(PermissionError):  # on Windows, while the user has a report open
                    save()  # after every batch, so that even a kill keeps the finished rows
    finally:
        if runs:
            show(runs, setup, plot)
            save()


def _concurrencies(text: str | None, batch_size: int) -> list[int]:
    if text and batch_size > 1:
        raise InputError("-bs runs copies of one prompt, and --concurrency different prompts. Give one of them.")
    sizes = sorted(set(integers(text or "1", "--concurrency", "1,4,16")))
    for size in (*sizes, batch_size):
        check_integer("A concurrency or batch size", size, 1, 256)
    return sizes


def _entries(prompt: str | None, file: Path | None, indices: str | None) -> list[tuple[int, FilePrompt]]:
    if prompt is not None and file:
        raise InputError("Give -p or -pf, not both.")
    entries = [FilePrompt(prompt, "-p")] if prompt is not None else read_prompts(file) if file else built_in_prompts()
    if any(entry.later_turns for entry in entries):
        terminal.note("Some prompts have several turns. Only the first of each is run.")
    chosen = range(len(entries)) if indices is None else integers(indices, "-pi", "0 2 5")
    for index in chosen:
        check_integer("-pi", index, 0, len(entries) - 1)
    return [(index, entries[index]) for index in chosen]


def _check_outputs(csv_file: Path | None, json_file: Path | None, text_folder: Path | None, plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in _PLOT_FORMATS:
        raise InputError(f"--plot needs a file name that ends in {', '.join(_PLOT_FORMATS)}.")
    for file in filter(None, (csv_file, json_file, plot)):
        if file.is_dir():
            raise InputError(f"{file} is a folder. Give a file name.")
    for folder in filter(None, (text_folder, *(file.parent for file in (csv_file, json_file, plot) if file))):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {folder}: {error.strerror}. Choose another place.") from None


def _encode(index: int, entry: FilePrompt, preflight: "Preflight") -> "BenchPrompt":
    from ovspec.bench.benchmark import BenchPrompt

    started = time.perf_counter()
    try:
        tokens = preflight.check(entry.prompt, entry.options)
    except InputError as error:
        raise InputError(f"{entry.origin}: {error}") from None
    return BenchPrompt(index, tokens, entry.category, 1000 * (time.perf_counter() - started))
