"""The entry point: the commands, and how errors become messages and exit statuses."""

import signal
import sys
from typing import Annotated, Any

import typer

from ovspec import __version__
from ovspec.errors import InputError, OvspecError

from . import bench, cache, chat, convert, detect, evaluate, generate, inspect, serve, terminal, train

# By way of Typer, which may use Click or a copy of its own.
_UsageError: type[Exception] = typer.BadParameter.__bases__[0]
_SUGGESTION = " Did you mean"

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, keys among them
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate.generate, chat.chat, convert.convert, bench.bench, serve.serve, train.train, detect.detect):
    app.command()(command)
app.command("eval")(evaluate.evaluate)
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


def _print_usage_error(error: Any) -> None:
    first, *suggestions = error.format_message().split(_SUGGESTION)  # Typer and Click each add one
    if first.strip():  # with no arguments it has printed the help, and has no more to say
        terminal.note(f"Error: {_SUGGESTION.join([first, *suggestions[-1:]])}", "red")
        terminal.note(f"`{error.ctx.command_path if error.ctx else 'ovspec'} --help` shows the usage.")


def _exit_on_signal(number: int, _frame: object) -> None:
    """By an exception, so that half-written files are deleted on the way out. A second signal ends it at once."""
    signal.signal(number, signal.SIG_DFL)
    sys.exit(128 + number)


def main() -> None:
    terminal.set_up()
    signal.signal(signal.SIGTERM, _exit_on_signal)
    try:
        # A prompt's * and ? are not file patterns, and a usage error is ours to print, since it repeats user text.
        sys.exit(app(_arguments(), prog_name="ovspec", windows_expand_args=False, standalone_mode=False))
    except _UsageError as error:
        _print_usage_error(error)
        sys.exit(2)
    except typer.Abort:
        sys.exit(1)
    except OvspecError as error:
        terminal.note(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (OSError, MemoryError) as error:
        terminal.note(f"Error: {error if isinstance(error, OSError) else 'The machine ran out of memory.'}", "red")
        sys.exit(1)


if __name__ == "__main__":
    main()
