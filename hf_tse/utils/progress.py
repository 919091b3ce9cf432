"""Progress bars for work that is usually too short to need one."""

from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 2
_AUDIO_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"


def create_progress_bar(progress: bool | None = None, **options: Any) -> tqdm:
    """With `progress=None`, the bar appears only on a terminal and after a delay. `options` go to `tqdm`."""
    if progress is None:
        return tqdm(disable=None, delay=_DELAY_SECONDS, leave=False, **options)
    return tqdm(disable=not progress, leave=False, **options)


def create_audio_progress_bar(progress: bool | None, description: str, seconds: float) -> tqdm:
    """Return a bar whose `update` takes seconds of audio."""
    # The margin keeps rounding errors from exceeding the total.
    return create_progress_bar(progress, desc=description, total=seconds + 1e-3, bar_format=_AUDIO_FORMAT)
