"""The command line. Each command makes one library call, and PyTorch is not imported before that call."""

import gc
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

import tyro

from splatkin.cli import bapps, commands, insets
from splatkin.cli.commands import PartialFailureError
from splatkin.cli.flags import Command, make_command, make_command_group
from splatkin.cli.streams import configure_standard_streams
from splatkin.compute.memory import is_out_of_memory
from splatkin.errors import SplatkinError
from splatkin.io.termination import TerminationInterrupt, install_termination_handlers
from splatkin.progress import showing_progress

_USER_ERROR_STATUS = 2
_SIGNAL_STATUS_BASE = 128  # Shells report a terminated process as this plus the signal number.
# At the default threshold, scanning PyTorch's million objects for cycles during import and at exit takes over a second.
_GC_THRESHOLD = 100_000


def run() -> None:
    """Apply process-wide settings and call `main`. This is the entry point of the `splatkin` executable."""
    gc.set_threshold(_GC_THRESHOLD)
    configure_standard_streams()
    install_termination_handlers()
    try:
        main()
    finally:
        if "ai_edge_litert" not in sys.modules:  # LiteRT would report its uncollected objects as leaks.
            gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (by default `sys.argv`) and print its summary, or exit with an error message."""
    command = tyro.extras.subcommand_cli_from_dict(
        _make_commands(),
        prog="splatkin",
        description="Turn a video of a person into an animatable 3D Gaussian avatar.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.OmitArgPrefixes),
    )
    try:
        with showing_progress():
            summary = command.run()
    except SplatkinError as error:
        if isinstance(error, PartialFailureError):
            _print_summary(error.summary)
        _exit_with_error(str(error))
    except KeyboardInterrupt as interrupt:
        signal_number = interrupt.signal_number if isinstance(interrupt, TerminationInterrupt) else signal.SIGINT
        sys.exit(_SIGNAL_STATUS_BASE + signal_number)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        _exit_with_error(f"Out of memory ({cause}). Use a smaller input or image size, or free more memory.")
    _print_summary(summary)


def _print_summary(summary: str) -> None:
    try:
        print(summary, flush=True)
    except OSError as error:
        _exit_with_error(f"Cannot write to standard output: {error.strerror}. Redirect it to a writable location.")


def _exit_with_error(message: str) -> NoReturn:
    print(f"splatkin: {message}", file=sys.stderr)
    sys.exit(_USER_ERROR_STATUS)


def _make_commands() -> dict[str, Callable[..., Command]]:
    return {
        "create": make_command(commands.run_create),
        "batch": make_command(commands.run_batch),
        "track": make_command(commands.run_track),
        "render": make_command(commands.run_render),
        "view": make_command(commands.run_view),
        "export": make_command(commands.run_export),
        "evaluate": make_command(commands.run_evaluate),
        "compare": make_command(commands.run_compare),
        "inset": make_command_group(
            "Blend a detailed image of a part into the whole, without a seam.",
            {
                "face": insets.run_face,
                "refine": insets.run_refine,
                "bodies": insets.run_bodies,
                "montage": insets.run_montage,
                "project": insets.run_project,
            },
        ),
        "bapps": make_command_group(
            "Score or train perceptual metrics on human judgments in the BAPPS layout.",
            {"score": bapps.run_score, "train": bapps.run_train},
        ),
    }
