"""The entry point: the commands, and how errors become messages and exit statuses."""

import sys
from typing import Annotated

import typer

from ovspec import __version__
from ovspec.errors import InputError, OvspecError

from . import bench, cache, chat, convert, detect, generate, inspect, serve, terminal, train

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, keys among them
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, convert.convert, bench.bench, serve.serve, train.train, detect.detect):
    app.command()(command)
app.command()(inspect.inspect)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ovspec {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Faster LLM answers on OpenVINO, by speculative decoding. Try: ovspec generate "Why is the sky blue?" """


def _arguments() -> list[str]:
    arguments = sys.argv[1:]
    if arguments[:1] != ["bench"]:
        return arguments
    parameters = typer.main.get_command(app).commands["bench"].params  # type: ignore[attr-defined]
    takes_value = {flag for parameter in parameters if not parameter.is_flag for flag in parameter.opts}
    known = {flag for parameter in parameters for flag in parameter.opts} | {"-h", "--help"}
    return bench.rewrite_arguments(arguments, known, takes_value)


def main() -> None:
    terminal.set_up()
    try:
        app(_arguments(), prog_name="ovspec", windows_expand_args=False)  # a prompt's * and ? are not file patterns
    except OvspecError as error:
        terminal.note(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (OSError, MemoryError) as error:
        terminal.note(f"Error: {error if isinstance(error, OSError) else 'The machine ran out of memory.'}", "red")
        sys.exit(1)


if __name__ == "__main__":
    main()
