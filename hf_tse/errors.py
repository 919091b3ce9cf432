"""The package's exception type, and checks that raise it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

from huggingface_hub.errors import StrictDataclassError


class InputError(ValueError):
    """An invalid recording, cue, dataset or setting. The message names the cause."""


def check_names(names: Iterable[str], known: Iterable[str], kind: str) -> None:
    """Raise `InputError` for the first of `names` that is not in `known`, and suggest the closest match."""
    choices = sorted(known)
    for name in names:
        if name not in choices:
            matches = get_close_matches(str(name), choices, n=1)
            suggestion = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
            raise InputError(f"Unknown {kind} {name!r}. {suggestion}")


@contextmanager
def as_input_error(prefix: str = "") -> Iterator[None]:
    """Convert a strict dataclass's validation error, which is not a `ValueError`, to `InputError`."""
    try:
        yield
    except StrictDataclassError as error:
        raise InputError(f"{prefix}{error.__cause__ or error}") from None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency. If it is missing, the error names the install command."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f'This needs {error.name}. Install it with: pip install "hf_tse[{extra}]"') from None
