"""`ovspec serve`."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovspec.errors import InputError, OvspecError
from ovspec.pipelines.options import RunOptions

from . import options
from .options import RUN, Keywords, run_keywords, with_options


@with_options(run=RUN)
def serve(
    run: Keywords,
    named: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="Chat models, embedders and rerankers.", show_default=False),
    ] = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="Require this key. Repeatable. Or OVSPEC_API_KEY.")
    ] = None,
    watermark_key: Annotated[
        str | None, Option(metavar="N", help="Mark every answer. Or OVSPEC_WATERMARK_KEY.")
    ] = None,
    sampling: Annotated[str, Option(metavar="greedy|model", help="Where a request's defaults come from.")] = "model",
    cors_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Allow this web origin. Repeatable.")
    ] = None,
    max_queue: Annotated[int, Option(metavar="N", min=1, help="Answers running or waiting, before 429.")] = 256,
    max_models: Annotated[
        int | None, Option(metavar="N", min=1, help="Models in memory at once. Default: as many as fit.")
    ] = None,
    tool_format: Annotated[
        str, Option(metavar="auto|NAME", help="How the model writes tool calls. Default: by its chat template.")
    ] = "auto",
) -> None:
    """Serve OpenAI's and Anthropic's APIs, completion for editors, and retrieval."""
    from ovspec.conversion.resolve import open_model
    from ovspec.serve import server
    from ovspec.serve.models import Catalog, ChatModel, Retriever, ServedModel
    from ovspec.serve.service import Settings

    from .preflight import Preflight

    api_keys = _api_keys(api_key)
    settings = Settings(api_keys, options.watermark_key(watermark_key), cors_origin or (), max_queue, max_models)
    first, run = run_keywords(run, named[0] if named else None)
    names = [first, *(named or [])[1:]]
    parsed = RunOptions.parse(run)
    defaults = {"sampling": sampling, "tool_format": tool_format}

    chat_names = [name for name in names if not (name and _is_for_retrieval(name, parsed))]
    for name in chat_names:
        with _naming(name, names):
            Preflight(name, run, defaults)
    if not chat_names:
        unused = [name for name in run if name not in Retriever.RUN_OPTIONS]
        _refuse_without_chat_model(
            **dict.fromkeys(unused, True),
            watermark_key=watermark_key is not None,
            sampling=sampling != "model",
            tool_format=tool_format != "auto",
        )

    with server.bind(host, port) as listener:
        # Whatever must be downloaded or converted is, now: no request does that.
        models: list[ServedModel] = []
        for name in names:
            with _naming(name, names):
                if name is None or name in chat_names:
                    models.append(ChatModel(name, open_model(name, parsed), parsed, defaults))
                else:
                    models.append(Retriever.open(name, parsed))
        catalog = Catalog(models)
        if len(models) > 1 and parsed.may_be_refused:  # a refusal belongs at the start, and not with a request
            for model in models:
                with _naming(model.given, names):
                    model.load()
                model.unload()
                gc.collect()  # the next model needs the memory now
        server.serve(catalog, settings, listener)


@contextmanager
def _naming(name: str | None, names: list[str | None]) -> Iterator[None]:
    """Among several, an error must say which model it is about."""
    try:
        yield
    except OvspecError as error:
        if len(names) == 1:
            raise
        raise InputError(f"For {name}: {error}") from None


def _is_for_retrieval(name: str, run: RunOptions) -> bool:
    from ovspec.conversion.resolve import locate
    from ovspec.embedding.model import model_task

    if not Path(name).is_dir() and isinstance(locate(name, run), Path):  # converted already, so the hub is not asked
        return False
    return model_task(name) is not None


def _refuse_without_chat_model(**is_given: bool) -> None:
    if flags := [f"--{name.replace('_', '-')}" for name, given in is_given.items() if given]:
        raise InputError(f"Only a chat model takes {', '.join(flags)}, and none is named. Drop that, or name one.")


def _api_keys(given: list[str] | None) -> list[str]:
    # typer would split the variable at its spaces, and each word would be a key.
    from_environment = os.environ.get("OVSPEC_API_KEY")
    keys = given or ([from_environment] if from_environment else [])
    if not all(key.strip() for key in keys):
        raise InputError("--api-key is empty, which would leave the server open. Give a key, or leave it out.")
    return keys
