"""Dynamic mixing: simulates a new mixture from single-speaker rows for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..media.audio import to_samples
from ..media.reader import resample_to_mono
from ..utils.arrow import Table
from ..utils.rows import Row, add_row_context, format_row_label, join_truncated
from .augmentation import apply_telephone_band, scale_to_rms
from .cue_sampling import Source, crop_with_cues
from .rooms import spatialise
from .schema import open_utterance
from .speaker_pool import SpeakerPoolDataset

_TARGET_ABSENT, _TARGET_ONLY = range(2)


@dataclass(frozen=True)
class SimulatedMixture:
    """
    Attributes:
        images: (sources, microphones, samples). An absent speaker's image is silent.
        noise: (microphones, samples).
        conditions: For each of its two samples, `_TARGET_ABSENT`, `_TARGET_ONLY` or a larger value for neither.
    """

    sources: list[Source]
    images: np.ndarray
    noise: np.ndarray
    conditions: np.ndarray


class DynamicMixingDataset(SpeakerPoolDataset):
    """The first two speakers of a mixture alternate as the target. With `both_targets`, each mixture is used twice."""

    def set_table(self, table: Table) -> None:
        super().set_table(table)
        self._cached_mixture: tuple[tuple[int, int], SimulatedMixture] | None = None
        self._available_masks = {sampler: sampler.get_available_mask(self) for sampler in self.cues.samplers}
        self._can_be_target = np.any(list(self._available_masks.values()), axis=0)
        weights = self.pool.get_weights(self.settings.corpus_weights) * self._can_be_target
        self._target_clips = np.arange(len(self.pool), dtype=np.int32).repeat(weights)
        self._check_speakers()

    def create_sample(self, index: int) -> Row:
        samples_per_mixture = 2 if self.settings.both_targets else 1
        mixture_index, target_index = index // samples_per_mixture, index % 2
        if self._cached_mixture is None or self._cached_mixture[0] != (self.epoch, mixture_index):
            rng = self.create_rng(mixture_index * samples_per_mixture)
            self._cached_mixture = (self.epoch, mixture_index), self._simulate_mixture(rng)
        _, simulated = self._cached_mixture
        condition = simulated.conditions[target_index]
        if condition == _TARGET_ABSENT:
            target_index = -1
        elif not self._can_be_target[simulated.sources[target_index].clip]:
            target_index = 0
        source, image = simulated.sources[target_index], simulated.images[target_index]
        mixture = (image if condition == _TARGET_ONLY and image.any() else simulated.images.sum(0)) + simulated.noise
        worker_suffix = f"-{self.worker_id}" if self.worker_id else ""
        sample = {
            "mixture_id": f"{self.epoch}-{self.first_index // samples_per_mixture + mixture_index}{worker_suffix}",
            "speaker_id": self.pool.speakers.names[self.pool.speakers.codes[source.clip]],
            "sampling_rate": self.sampling_rate,
            "mixture": mixture if len(mixture) > 1 else mixture[0],
            "target": image[0].copy(),
        }
        if self.cues.needs_array:
            sample["mic_positions"] = np.array(self.room.mic_positions, np.float32)
        for sampler in source.cues:
            sampler.annotate(sample, source.row, source.crop_range)
        if "text" in sample and not image.any():
            sample["text"] = ""
        return sample | self._sample_cues(source, image.shape[1] / self.sampling_rate, index)

    def _sample_cues(self, source: Source, seconds: float, index: int) -> Row:
        masks = self._available_masks
        available = [sampler for sampler in masks if masks[sampler][source.clip] and sampler.is_usable(source, seconds)]
        if not available:
            label = format_row_label(source.row, self.pool.get_row_index(source.clip))
            raise InputError(f"{label}: It has no cue that the model takes, since its lips never show a face.")
        columns: Row = {}
        for sampler in self.cues.apply_dropout(available, self.create_rng(index, 1)):
            columns |= sampler.simulate(self, source, seconds, self.create_rng(index, 2 + available.index(sampler)))
        return columns

    def _simulate_mixture(self, rng: np.random.Generator) -> SimulatedMixture:
        settings, rate = self.settings, self.sampling_rate
        thresholds = np.cumsum([settings.absent_probability, settings.alone_probability])
        conditions = np.searchsorted(thresholds, rng.random(2), "right")
        has_absent_speaker = _TARGET_ABSENT in conditions
        clips = self._sample_clips(has_absent_speaker, rng)
        audible_count = 1 if rng.random() < settings.solo_probability else len(clips) - has_absent_speaker
        segment_length, overlap_ratio = to_samples(settings.segment_seconds, rate), rng.uniform(*settings.overlap_ratio)
        rms_db = rng.uniform(*settings.level_db)
        sources, waveforms = [], []
        for index, clip in enumerate(clips):
            max_length = compute_source_length(segment_length, overlap_ratio)
            if index and rng.random() < settings.partial_overlap_probability:
                max_length = int(rng.integers(max_length // 4, max_length))
            may_be_target = index < 2 or index == len(clips) - has_absent_speaker
            source, waveform = self._load_source(clip, max_length, may_be_target, rng)
            sources.append(source)
            waveforms.append(scale_to_rms(waveform, rms_db + (rng.uniform(*settings.interferer_db) if index else 0)))

        onsets, length = sample_onsets(list(map(len, waveforms[:audible_count])), overlap_ratio, segment_length, rng)
        signals = np.zeros((len(clips) + 1, length), np.float32)
        step = max(to_samples(max(sampler.frame_seconds for sampler in self.cues.samplers), rate), 1)
        for signal, source, waveform, onset in zip(signals, sources, waveforms, onsets, strict=False):
            onset -= onset % step
            signal[onset : onset + len(waveform)] = waveform
            source.crop_range = replace(source.crop_range, delay=onset / rate)
        signals[-1] = self.sample_noise(length, rms_db, settings.noise_probability, rng)
        if rng.random() < settings.telephone_probability:
            signals = apply_telephone_band(signals, rate)
        return SimulatedMixture(sources, *self._apply_room(sources, signals, rng), conditions)

    def _apply_room(
        self, sources: list[Source], signals: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the images of the sources and of the noise, the last of `signals`, and set the sources' directions."""
        needs_array, probability = self.cues.needs_array, self.settings.reverb_probability
        if probability is None:
            probability = needs_array or self.settings.room is not None
        room = self.room if needs_array else self.mono_room
        if rng.random() >= probability:
            if not needs_array:
                return signals[:-1, None], signals[-1:]
            room = replace(room, rt60_seconds=(0, 0))
        has_noise = signals[-1].any()
        result = spatialise(signals if has_noise else signals[:-1], room, self.sampling_rate, rng)
        for source, direction in zip(sources, result.directions, strict=False):
            source.direction = direction
        return result.images[: len(sources)], result.images[-1] if has_noise else np.zeros_like(result.images[0])

    def _load_source(
        self, clip: int, max_length: int, may_be_target: bool, rng: np.random.Generator
    ) -> tuple[Source, np.ndarray]:
        """Crop the clip to `max_length` samples, unless a cue requires more."""
        row, speed = self.pool.get_row(clip), float(rng.choice(self.settings.speeds))
        seconds = max_length * speed / self.sampling_rate
        samplers = [sampler for sampler, mask in self._available_masks.items() if may_be_target and mask[clip]]
        with add_row_context(row, self.pool.get_row_index(clip)):
            cues = {sampler: cue for sampler in samplers if (cue := sampler.load_before_crop(self, row, seconds, rng))}
            audio, crop_range = crop_with_cues(
                open_utterance(row), seconds, cues, rng, self.pool.get_fraction_range(clip)
            )
        waveform = resample_to_mono(audio, self.sampling_rate, speed)
        if audio.seconds <= seconds + 1 / audio.sampling_rate:
            waveform = waveform[:max_length]
        return Source(clip, row, replace(crop_range, speed=speed), cues), self.augment_spectrum(waveform, rng)

    def _sample_clips(self, has_absent_speaker: bool, rng: np.random.Generator) -> list[int]:
        """The first clip can be a target, and so can the absent speaker's, which is last."""
        settings, speakers = self.settings, self.pool.speakers
        clips: list[int] = []
        while len(clips) < 1 + has_absent_speaker:
            clip = int(self._target_clips[rng.integers(len(self._target_clips))])
            if speakers.codes[clip] not in speakers.codes[clips]:
                clips.append(clip)
        count = settings.talkers + has_absent_speaker + (rng.random() < settings.third_talker_probability)
        while len(clips) < min(count, len(speakers.names)):
            interferer = self.pool.sample_interferer(clips, rng, rng.random() < settings.same_corpus_probability)
            clips.insert(len(clips) - has_absent_speaker, interferer)
        return [self.pool.replace_short_clip(clip, self._can_be_target, rng) for clip in clips]

    def _check_speakers(self) -> None:
        speakers, has_absent_speaker = self.pool.speakers, self.settings.absent_probability > 0
        requirement = ", or ".join(sampler.requirement for sampler in self.cues.samplers)
        interferer_codes = np.unique(speakers.codes[~self._can_be_target])
        names = join_truncated([repr(speakers.names[code]) for code in interferer_codes], ", ")
        if len(np.unique(speakers.codes[self._target_clips])) < 1 + has_absent_speaker:
            raise InputError(f"Too few speakers can be a target, which requires {requirement}. These cannot: {names}.")
        if len(speakers.names) < self.settings.talkers + has_absent_speaker:
            expected = f"`talkers`={self.settings.talkers}" + " and an absent target" * has_absent_speaker
            raise InputError(f"Mixtures with {expected} need as many speakers; the data has {len(speakers.names)}.")
        if len(interferer_codes):
            self.warn_once(
                f"{(~self._can_be_target).sum()} clips only interfere, since a target requires {requirement}. "
                f"Their speakers: {names}."
            )


def compute_source_length(mixture_length: int, overlap_ratio: float) -> int:
    """Return the length of each of two sources that fill `mixture_length` at `overlap_ratio`."""
    return int(mixture_length / (2 - overlap_ratio))


def sample_onsets(
    lengths: Sequence[int], overlap_ratio: float, min_length: int, rng: np.random.Generator
) -> tuple[list[int], int]:
    """Return each source's onset and the mixture's length. `overlap_ratio` applies to the first two sources."""
    onsets, mixture_length = [], max(min_length, *lengths)
    if overlap_ratio != 1 and len(lengths) > 1:
        leader = int(rng.integers(2))
        lag = lengths[leader] - round(overlap_ratio * min(lengths[:2]))
        pair_length = lag + lengths[1 - leader]
        mixture_length = max(mixture_length, pair_length)
        start = int(rng.integers(mixture_length - pair_length + 1))
        onsets = [start + lag * (index != leader) for index in (0, 1)]
    onsets += [int(rng.integers(mixture_length - length + 1)) for length in lengths[len(onsets) :]]
    return onsets, mixture_length
