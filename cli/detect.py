"""`ovspec detect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ovspec.errors import InputError
from ovspec.pipelines.options import RunOptions
from ovspec.utils.files import read_text

from . import options, standard_input, terminal

_MAX_CHARACTERS = 1_000_000


def detect(
    file: Annotated[Path | None, Argument(help="Text, a JSON list of token ids, or `generate --json` lines.")] = None,
    watermark_key: Annotated[str | None, Option(metavar="N", help="Or set OVSPEC_WATERMARK_KEY.")] = None,
    model: Annotated[str | None, Option("-m", "--model", metavar="MODEL", help="Whose tokenizer reads text.")] = None,
    watermark_context_width: Annotated[int, Option(metavar="N", help="As when the text was written.")] = 4,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test an answer, without its prompt, for a watermark."""
    from ovspec.sampling.watermark import detect as test_tokens

    if (key := options.watermark_key(watermark_key)) is None:
        raise InputError("Detection needs the key. Give --watermark-key, or set OVSPEC_WATERMARK_KEY.")
    if file is None and not standard_input.is_piped():
        raise InputError("Give a file, or send the text on standard input.")
    text = read_text(file) if file and str(file) != "-" else standard_input.read()
    if not text.strip():
        raise InputError("There is no text to test.")
    for token_ids in _token_lists(text) or [_encode(text.removesuffix("\n"), model)]:
        found = test_tokens(token_ids, key, context_width=watermark_context_width)
        verdict = "Watermarked" if found.is_watermarked else "No watermark found"
        line = (
            json.dumps(asdict(found))
            if as_json
            else f"{verdict}: p = {found.p_value:.3g}, from {found.scored_tokens} tokens."
        )
        terminal.write(f"{line}\n")


def _token_lists(text: str) -> list[list[int]] | None:
    """None if `text` is not token ids: an answer may well be JSON itself."""
    try:
        values: list[Any] = [json.loads(text)]
    except (ValueError, RecursionError):
        try:
            values = [json.loads(line) for line in text.split("\n") if line.strip()]
        except (ValueError, RecursionError):
            return None
    lists: list[Any] = [
        v.get("token_ids") if isinstance(v, dict) else v for v in values if not (isinstance(v, dict) and "error" in v)
    ]
    return lists if all(isinstance(ids, list) and all(type(i) is int for i in ids) for ids in lists) else None


def _encode(text: str, model: str | None) -> list[int]:
    from ovspec.conversion.resolve import small_files
    from ovspec.text.tokenizer import Tokenizer

    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"The text is over the limit of {_MAX_CHARACTERS} characters. A few pages show the mark.")
    return Tokenizer(small_files(model, RunOptions())).encode(text, add_special_tokens=False)
