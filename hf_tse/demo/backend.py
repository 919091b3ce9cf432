"""Produces the files that the page shows: the example inputs, and the result and plot of an extraction."""

import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from ..configuration_tse import TSEConfig
from ..cues.spatial.geometry import SPEED_OF_SOUND
from ..errors import InputError
from ..media.audio import open_audio
from ..media.decoding import AudioDecoder
from ..media.sources import format_source_name
from ..pipeline import TSEPipeline
from ..plots import plot_extraction

# A wheel installs the repository's `examples` directory at the first path.
_INSTALLED_EXAMPLES = Path(__file__).parent / "example"
EXAMPLE_DIRECTORY = _INSTALLED_EXAMPLES if _INSTALLED_EXAMPLES.is_dir() else Path(__file__).parents[2] / "examples"
# A linear array along either axis can distinguish these directions.
_EXAMPLE_AZIMUTHS = {"a": 30, "b": 110}
# A file name may have 255 bytes, and a character takes up to four.
_MAX_STEM_LENGTH = 50


class DemoBackend:
    """Runs `extract` on uploaded files.

    Args:
        directory: Holds the uploads and the results. The server serves no other files.
    """

    def __init__(self, extract: TSEPipeline, directory: Path, max_minutes: float) -> None:
        self.extract, self.directory, self.max_minutes = extract, directory, max_minutes

    def run_extraction(self, mixture: str | None, cues: Mapping[str, Any], format: str) -> tuple[Path, Path]:
        """Return the paths of the extracted audio and of its plot."""
        if (source := mixture or cues.get("video")) is None:
            raise InputError("There is no recording. Upload or record one in step 1.")
        self._check_duration(source, "recording")
        if "enrollment" in cues:
            self._check_duration(cues["enrollment"], "enrollment")
        audio = open_audio(source, "recording")
        output = self.create_request_directory() / f"{Path(source).stem[:_MAX_STEM_LENGTH]}-voice.{format}"
        self.extract.to_file(audio, output, progress=False, **cues)
        return output, plot_extraction(self.extract.model.config, audio, cues, output, output.with_suffix(".png"))

    def remove_directories(self, message: str) -> str:
        """Reduce the server paths in `message` to the file names that the user knows."""
        directory = re.escape(str(self.directory)).replace(r"\\", r"\\+")
        return re.sub(rf"{directory}[/\\]+\w+[/\\]+", "", message)

    def create_request_directory(self) -> Path:
        """Only its random name keeps one user's results from other users."""
        (directory := self.directory / secrets.token_hex(16)).mkdir()
        return directory

    def _check_duration(self, path: str, role: str) -> None:
        """Decode up to the limit: a small file can hold days of audio, whatever its header states."""
        seconds, name = 0.0, format_source_name(path, role)
        for block, sampling_rate in AudioDecoder(path, name).iter_blocks():
            seconds += block.shape[1] / sampling_rate
            if seconds > 60 * self.max_minutes:
                raise InputError(
                    f"{name} is longer than this page's limit of {self.max_minutes:g} min. "
                    "The command hf-tse extract accepts any length."
                )


def write_example(config: TSEConfig, speaker: str, directory: Path) -> dict[str, Any]:
    """Write the example's files for `speaker`, "a" or "b", and return the values of the page's fields."""
    values = {}
    if "spatial" in config.cues:
        values["azimuth"] = str(_EXAMPLE_AZIMUTHS[speaker])
        values["mixture"] = str(directory / "array.wav")
        _write_array_mixture(values["mixture"], np.array(config.cues["spatial"].mic_positions))
    else:
        values["mixture"] = str(shutil.copy(EXAMPLE_DIRECTORY / "mixture.flac", directory))
    if "speaker" in config.cues:
        values["enrollment"] = str(shutil.copy(EXAMPLE_DIRECTORY / f"enrollment_{speaker}.flac", directory))
    return values


def _write_array_mixture(path: str, positions: np.ndarray) -> None:
    """Simulate plane waves, since a room would need the `rooms` extra. Channel 0 equals the mono mixture."""
    images = []
    for speaker, azimuth in _EXAMPLE_AZIMUTHS.items():
        source, sampling_rate = soundfile.read(EXAMPLE_DIRECTORY / f"target_{speaker}.flac")
        direction = np.cos(np.radians(azimuth)), np.sin(np.radians(azimuth)), 0
        advance_seconds = (positions - positions[0]) @ direction / SPEED_OF_SOUND
        shifts = np.exp(2j * np.pi * np.outer(advance_seconds, np.fft.rfftfreq(len(source), 1 / sampling_rate)))
        images.append(np.fft.irfft(np.fft.rfft(source) * shifts, len(source)))
    soundfile.write(path, np.sum(images, 0).T, sampling_rate, "FLOAT")
