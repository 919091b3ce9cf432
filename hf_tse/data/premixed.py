"""Samples from rows that define their mixture: as `mixture` and `target`, or as sources and gains."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..media.audio import Audio
from ..media.reader import AudioReader, CropRange, resample_to_mono
from ..utils.arrow import Table
from ..utils.manifests import GEOMETRY_COLUMNS, parse_number, split_speaker_suffix
from ..utils.rows import Row, add_row_context, to_id
from .base import SeededDataset
from .cue_sampling import CueSampler, crop_with_cues
from .repositories import CueRepository
from .schema import check_enrollment, open_mixture_and_target
from .transcripts import truncate_transcript


class PremixedDataset(SeededDataset):
    """Each mix-target row, cropped to `segment_seconds` together with its cues. Missing cues are looked up."""

    def __len__(self) -> int:
        return len(self.table)

    def set_table(self, table: Table) -> None:
        super().set_table(table)
        self._fallbacks = {sampler: sampler.create_fallback_repository(self) for sampler in self.cues.samplers}

    def get_repositories(self, sampler: CueSampler) -> list[CueRepository]:
        return [*self.repositories, *filter(None, [self._fallbacks[sampler]])]

    def create_sample(self, index: int) -> Row:
        with add_row_context(row := self.table[index], row_index := self.table.first_index + index):
            return self._crop_row(row, index, row_index)

    def _crop_row(self, row: Row, index: int, row_index: int) -> Row:
        mixture, target = open_mixture_and_target(row)
        cues = self._select_cues(row, self.create_rng(index, 1))
        if self.settings.fixed:
            target_audio, crop_range = target.read(), CropRange(0, target.seconds, is_full_length=True)
        else:
            target_audio, crop_range = crop_with_cues(
                target, self.settings.segment_seconds, cues, self.create_rng(index)
            )
        has_geometry = any(sampler.needs_array for sampler in cues) or any(name in row for name in GEOMETRY_COLUMNS)
        sample = {
            "mixture_id": to_id(row.get("mixture_id", row_index)),
            "speaker_id": to_id(row.get("speaker_id")),
            "sampling_rate": self.sampling_rate,
            **self._select_channels(mixture.read_span(crop_range.start, crop_range.end), target_audio, has_geometry),
        }
        if self.settings.fixed and "text" in row:
            sample["text"] = row["text"]
        for cue_row in (*cues.values(), row):
            sample |= {name: cue_row[name] for name in self.cues.auxiliary_arguments if name in cue_row}
        for sampler in self.cues.samplers:
            sampler.annotate(sample, row, crop_range)
        for sampler, cue_row in cues.items():
            sample |= sampler.crop(self, cue_row, mixture, crop_range, self.create_rng(index, 2))
        return sample

    def _select_cues(self, row: Row, rng: np.random.Generator) -> dict[CueSampler, Row]:
        """Return the row that holds each cue that the sample keeps."""
        cues = {sampler: cue_row for sampler in self.cues.samplers if (cue_row := sampler.find(self, row, rng))}
        if not cues:
            names = " or ".join(f"`{name}`" for name in self.cues.columns)
            hints = "".join(sampler.hint for sampler in self.cues.samplers)
            raise InputError(f"It has no cue that the model takes: {names}.{hints}")
        return {sampler: cues[sampler] for sampler in self.cues.apply_dropout(list(cues), rng)}

    def _select_channels(self, mixture: Audio, target: Audio, has_geometry: bool) -> dict[str, np.ndarray]:
        """The target of an array is its image at the first microphone, which a downmix would not contain."""
        if (self.cues.needs_array and has_geometry) or self.cues.is_array(mixture.channels):
            target = target.select_channel(0)
        elif any(name in self.table.column_names for name in GEOMETRY_COLUMNS):
            mixture, target = mixture.select_channel(0), target.select_channel(0)
        waveform = target.to_mono(reference=mixture).resample(self.sampling_rate).samples[0]
        channels = mixture.resample(self.sampling_rate, len(waveform)).samples
        return {"mixture": channels if len(channels) > 1 else channels[0], "target": waveform}


class PredefinedMixtureDataset(PremixedDataset):
    """Rows of `source_N`, `gain_N` and cues such as `enrollment_N`. Each source is the target once."""

    def __len__(self) -> int:
        return len(self.table) * self.source_count

    def set_table(self, table: Table) -> None:
        super().set_table(table)
        self.source_count = count_sources(table.column_names)
        self._cached_rows: tuple[int, list[Row]] | None = None

    @property
    def speaker_ids(self) -> list[str]:
        columns = (self.table.get_labels(f"speaker_id_{index + 1}") for index in range(self.source_count))
        return list(dict.fromkeys(name for labels in columns for name in labels.names))

    def create_sample(self, index: int) -> Row:
        table_index, source_index = divmod(index, self.source_count)
        with add_row_context(row := self.table[table_index], row_index := self.table.first_index + table_index):
            if self._cached_rows is None or self._cached_rows[0] != table_index:
                self._cached_rows = table_index, expand_sources(row, self.source_count, self.sampling_rate)
            return self._crop_row(self._cached_rows[1][source_index], index, row_index)


def count_sources(column_names: Sequence[str]) -> int:
    return max(suffix for name, suffix in map(split_speaker_suffix, column_names) if name == "source" and suffix)


def expand_sources(row: Row, source_count: int, sampling_rate: int) -> list[Row]:
    """Mix the `source_N` columns, truncated to the shortest, and return a mix-target row for each."""
    columns = [(*split_speaker_suffix(column), value) for column, value in row.items()]
    rows, waveforms = [], []
    for index in range(source_count):
        rows.append({name: value for key in (None, index + 1) for name, suffix, value in columns if suffix == key})
        source = rows[-1].pop("source", None)
        audio = AudioReader(source, "source", row.get("sampling_rate")).read()
        check_enrollment(rows[-1] | {"target": source})
        waveforms.append(resample_to_mono(audio, sampling_rate) * parse_number(rows[-1].pop("gain", 1), "gain"))
    return mix_sources(rows, waveforms, min(map(len, waveforms)), sampling_rate)


def mix_sources(
    rows: Sequence[Row], waveforms: Sequence[np.ndarray], length: int, sampling_rate: int, noise: Any = 0
) -> list[Row]:
    """Add to each row its waveform, truncated or padded to `length`, as `target`, and their sum as `mixture`."""
    targets = [Audio(waveform[None], sampling_rate).resample(sampling_rate, length) for waveform in waveforms]
    mixture = Audio(sum(target.samples for target in targets) + noise, sampling_rate)
    return [
        (row if len(waveform) <= length else truncate_transcript(row, length / sampling_rate))
        | {"mixture": mixture, "target": target}
        for row, waveform, target in zip(rows, waveforms, targets, strict=True)
    ]
