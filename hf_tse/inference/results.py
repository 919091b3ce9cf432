"""What the pipeline returns."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..media.spans import Span
from .enrollment import Voice

logger = logging.getLogger(__name__)


class Result(dict[str, Any]):
    """The output of one extraction. A speech recognition pipeline accepts it, and does not modify it.

    Keys:
        audio: float32 (samples,), or (channels, samples) with `keep_channels=True`.
        sampling_rate: Of `audio`.
        target_spans: The (start, end) pairs in seconds in which the target speaks. None without assignment.
        speaker_model: The name of the speaker model that assignment used. None without assignment.
    """

    def __contains__(self, key: object) -> bool:
        return self.get("audio") is not None if key == "raw" else super().__contains__(key)

    def pop(self, key: str, *default: Any) -> Any:
        # transformers' audio pipelines pop these two keys from their argument.
        if key in ("raw", "sampling_rate") and key in self:
            return self["audio" if key == "raw" else key]
        return super().pop(key, *default)


def join_blocks(blocks: Iterable[np.ndarray], channels: int, length: int) -> np.ndarray:
    """Concatenate (channels, samples) `blocks` without holding two copies."""
    samples, position = np.empty((channels, length), np.float32), 0
    for block in blocks:
        samples[:, position : position + block.shape[1]] = block
        position += block.shape[1]
    return samples


@dataclass(frozen=True, eq=False)
class Speaker:
    """A result of `TSEPipeline.find_speakers`.

    Attributes:
        name: "speaker_1", "speaker_2" and so on by first appearance, or the name in an RTTM file.
        spans: The (start, end) pairs in seconds in which the speaker speaks.
        enrollment: Encoded from the speaker's cleanest speech. None if there is too little, or if the model takes no
            enrollment.
        speaker_model: The name of the speaker model that analyzed the recording.
    """

    name: str
    spans: list[Span]
    enrollment: Voice | None = field(repr=False)
    speaker_model: str

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.spans)


@dataclass
class Report:
    """The result of `TSEPipeline.to_folder`.

    Attributes:
        written: The new files.
        skipped: The existing files that the same mixture, cues, options and models produced.
        failed: The name and the cause for each other sample.
    """

    written: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    def add_failure(self, message: str) -> None:
        logger.warning("%s", message)
        self.failed.append(message)
