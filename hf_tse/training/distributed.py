"""Collective operations. Only the main process accesses `output_dir`, so machines need no shared file system."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import distributed, nn

from ..errors import InputError


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def run_on_all_processes[Result](function: Callable[[], Result]) -> Result:
    """Return the local result of `function`. An `InputError` or `OSError` in any process is raised in all of them."""
    if not _is_distributed():
        return function()
    local_error = None
    try:
        result = function()
    except (InputError, OSError) as error:
        local_error = error
    errors: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(errors, local_error)
    if any(errors):
        raise local_error or next(filter(None, errors))
    return result


def run_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0. All processes wait, and receive its result or its error."""
    if not _is_distributed():
        return function()
    results: list[Any] = [run_on_all_processes(lambda: function() if distributed.get_rank() == 0 else None)]
    distributed.broadcast_object_list(results)
    return results[0]


@contextmanager
def broadcast_directory(directory: Path | None) -> Iterator[str | None]:
    """Yield `directory` on rank 0, and a temporary copy of its files on the other ranks."""
    if directory is None or not _is_distributed():
        yield None if directory is None else str(directory)
        return
    files = run_on_main_process(
        lambda: {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}
    )
    with TemporaryDirectory() as copy:
        while files:
            name, content = files.popitem()
            Path(copy, name).write_bytes(content)
        yield str(directory) if distributed.get_rank() == 0 else copy


def broadcast_weights(model: nn.Module) -> None:
    if _is_distributed():
        for tensor in model.state_dict().values():
            distributed.broadcast(tensor, 0)
