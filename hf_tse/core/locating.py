"""Resolves a model name to a directory or a Hub id."""

from ..errors import InputError
from ..media.sources import is_hub_id
from ..pretrained import bundled
from ..utils.files import as_path


def locate_model(source: str) -> str:
    """Resolve a directory, bundled name or Hub id for `from_pretrained`. A mistyped path is never sent to the Hub."""
    path = as_path(source)
    if (path / "config.json").is_file():
        return str(path)
    try:
        return bundled(source)
    except InputError as error:
        if path.name == source and not path.exists():
            raise InputError(f"There is no directory {source!r}. {error}") from None
    if path.exists():
        raise InputError(f"{source!r} is not a saved model, which is a directory with a config.json.")
    if not is_hub_id(source):
        raise InputError(f"The model {source!r} does not exist.")
    return source
