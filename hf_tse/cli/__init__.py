"""The `hf-tse` command.

The entry point imports this directory as the top-level package `hf_tse_cli` (see pyproject.toml), because importing
`hf_tse` takes seconds. Modules here therefore import each other relatively, and import `hf_tse` by its absolute name
inside functions, after the arguments have been validated.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from . import commands


class _ArgumentParser(argparse.ArgumentParser):
    """Accepts both `--max-samples` and `--max_samples`, the style of transformers' training arguments."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        options = {name.replace("_", "-"): name for name in self._option_string_actions}
        tokens = (token.partition("=") for token in (sys.argv[1:] if args is None else args))
        normalized = [options.get(name.replace("_", "-"), name) + "".join(value) for name, *value in tokens]
        return super().parse_known_args(normalized, namespace)


class _VersionAction(argparse.Action):
    """Reads the package metadata only when `--version` is passed."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("hf_tse"))
        parser.exit()


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse `arguments` (default: `sys.argv[1:]`). The result's `run` attribute is the selected command's function."""
    parser = _ArgumentParser(prog="hf-tse", description="Target speaker extraction.", suggest_on_error=True)
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options, unknown_arguments = parser.parse_known_args(arguments)
    if "overrides" in options:
        options.overrides = unknown_arguments
    elif unknown_arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` selects and return its exit status."""
    options = parse_arguments(arguments)
    try:
        return options.run(options) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _format_user_error(error)) is None:
            raise
        print(f"hf-tse: error: {message}", file=sys.stderr)
        return 1


def _format_user_error(error: Exception) -> str | None:
    """Return the message for an error in the input or environment, or None for a bug, which needs its traceback."""
    # Matching class names avoids importing the libraries that define them.
    class_names = {error_class.__name__ for error_class in type(error).__mro__}
    if "StrictDataclassError" in class_names:
        # Validated configs wrap the ValueError or TypeError that has the message.
        return str(error.__cause__ or error)
    if "TransportError" in class_names:
        return f"The Hub cannot be reached: {error}"
    return str(error) if isinstance(error, ValueError | OSError | ModuleNotFoundError) else None
