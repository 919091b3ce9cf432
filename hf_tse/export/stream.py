"""A stream as a function from a chunk and a state to an output chunk and the next state, all of fixed shapes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..conditioning import Feature, Mixture, StreamingChunk, StreamingState
from ..inference.chunking import StreamChunker, get_framing
from ..inference.extraction import compute_running_gains
from ..layers import StreamingCache, delay_frames
from ..modeling_tse import TSEForExtraction
from .complex_pair import ComplexPair
from .graphs import Tensors, create_gain_tensors, unpack_enrollment

NEXT_PREFIX = "next_"
_BUFFER, _POSITION, _LENGTH = "state.heard", "state.position", "state.length"
_GAIN_KEY = "gain"


class _FixedShapeChunk(StreamingChunk):
    """Always has the shapes of a mid-stream chunk. `context.frame_mask` marks the frames inside the recording."""

    def __init__(self, context: Mixture, state: StreamingState, is_time_domain: bool) -> None:
        super().__init__(context, state, state.left_context)
        assert context.frame_mask is not None
        self._context_mask, self._is_time_domain, self._map_count = context.frame_mask, is_time_domain, 0

    def compute_feature(self, relate: Callable[[Mixture], Feature]) -> Feature:
        """A time-domain separator's last frames may lie beyond a map's. Offline, they repeat the map's last frame."""
        feature = super().compute_feature(relate)
        if not self._is_time_domain or feature.values.ndim < 4:
            return feature
        self._map_count += 1
        previous = delay_frames(f"map {self._map_count}", feature.values, self.carry)
        mask = self._context_mask[self.get_frame_slice(self.grid.hop_length), None, None]
        return replace(feature, values=torch.where(mask, feature.values, previous))

    def overlap_add(self, frames: Tensor, hop: int, window: Tensor | None = None) -> Tensor:
        if window is not None:
            first, overlap_count = self.state.left_context // hop, (frames.shape[-1] - 1) // hop
            window = window * self._context_mask[first - overlap_count : first + frames.shape[1], None]
        return super().overlap_add(frames, hop, window)


def _is_complex(entry: Any) -> bool:
    return isinstance(entry, ComplexPair) or (isinstance(entry, Tensor) and entry.is_complex())


def _flatten_entry(entry: Any) -> list[Tensor]:
    if _is_complex(entry):
        return [entry.real, entry.imag]
    return [entry] if isinstance(entry, Tensor) else [leaf for item in entry for leaf in _flatten_entry(item)]


def _unflatten_entry(template: Any, leaves: Iterator[Tensor]) -> Any:
    if _is_complex(template):
        return ComplexPair(next(leaves), next(leaves))
    return next(leaves) if isinstance(template, Tensor) else tuple(_unflatten_entry(item, leaves) for item in template)


class StreamStep:
    """The function that `stream.onnx` computes.

    Args:
        enrollment: An example result of `encode_enrollment`.
        chunk_size: The requested samples per step.

    Attributes:
        chunk_size: The samples per step, rounded up to whole frames.
        delay: The number of samples by which the output lags the input.
        initial_state: The `state.*` inputs, all zeros.
    """

    def __init__(self, model: TSEForExtraction, enrollment: Tensors, chunk_size: int) -> None:
        self._model = model
        chunker = StreamChunker(model.config)
        self._lookahead_frames = chunker.lookahead_frames
        self._half_frame = get_framing(model.config)[1] // 2
        self.chunk_size = math.ceil(chunk_size / chunker.step) * chunker.step
        # Whole chunks, so that either all or none of a step's frames lie before the start.
        self._right_context = math.ceil(chunker.right_context / self.chunk_size) * self.chunk_size
        # The frames that remain to be overlapped need their context too.
        self._left_context = 2 * chunker.left_context
        self.delay = self._right_context + self._half_frame
        self._module_names = {module: name for name, module in model.named_modules()}
        self._cache_template = self._create_cache_template(enrollment, chunker)
        self._cache_tensors = self._flatten_cache(self._cache_template)
        self.initial_state = {name: leaf.new_zeros(leaf.shape) for name, leaf in self._cache_tensors.items()} | {
            _BUFFER: torch.zeros(self._left_context + self._right_context),
            _POSITION: torch.zeros(1, dtype=torch.int64),
            _LENGTH: torch.zeros(1, dtype=torch.int64),
        }

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Map `chunk`, `chunk_length`, the encoded enrollment and `state.*` to `audio` and `next_state.*`."""
        position, length = inputs[_POSITION], inputs[_LENGTH] + inputs["chunk_length"]
        chunk = torch.where(torch.arange(self.chunk_size) < inputs["chunk_length"], inputs["chunk"][0], 0.0)
        buffer, start = torch.cat([inputs[_BUFFER], chunk]), position - self._right_context
        leaves = (inputs[name] for name in self._cache_tensors)
        cache = {owner: _unflatten_entry(entry, leaves) for owner, entry in self._cache_template.items()}
        audio, cache = self._separate(buffer, start, length, inputs, cache)
        state = self._flatten_cache(cache)
        if self._right_context:
            state = {name: torch.where(start >= 0, leaf, inputs[name]) for name, leaf in state.items()}
        state |= {_BUFFER: buffer[self.chunk_size :], _POSITION: position + self.chunk_size, _LENGTH: length}
        return {"audio": audio} | {NEXT_PREFIX + name: leaf for name, leaf in state.items()}

    def _separate(
        self, buffer: Tensor, start: Tensor, length: Tensor, enrollment: Mapping[str, Tensor], cache: StreamingCache
    ) -> tuple[Tensor, StreamingCache]:
        """Return the output and next cache for the chunk at `start` of a recording that has `length` samples so far."""
        features, enrollment_cache = unpack_enrollment(self._model, enrollment)
        chunk = self._create_chunk(buffer, start - self._left_context, length, cache | enrollment_cache)
        audio = self._model.separate(chunk, features)
        cache = {owner: entry for owner, entry in chunk.carry.items() if owner not in enrollment_cache}
        positions = start - self._half_frame + torch.arange(self.chunk_size)
        audio = torch.where((positions >= 0) & (positions < length), audio, 0.0)
        if _GAIN_KEY in cache:
            mixture = buffer.narrow(0, self._left_context - self._half_frame, self.chunk_size)
            gains, cache[_GAIN_KEY] = compute_running_gains(
                torch, audio[0].double(), mixture.double(), cache[_GAIN_KEY]
            )
            audio = audio * gains.float()
        return audio, cache

    def _create_chunk(self, buffer: Tensor, origin: Tensor, length: Tensor, cache: StreamingCache) -> _FixedShapeChunk:
        """Reflect `buffer`, which begins at sample `origin`, at the recording's ends, as the offline STFT does."""
        separator, size = self._model.config.separator, len(buffer)
        stft = separator.grid
        end = (length + stft.get_end_padding(stft.bins)).clamp(min=stft.bins)
        positions = (origin + torch.arange(size)).abs()
        reflected = torch.where(positions < end, positions, 2 * (end - 1) - positions)
        spectra = stft.transform(buffer.index_select(0, (reflected - origin).clamp(0, size - 1))[None, None])
        centers = origin + torch.arange(spectra.shape[2]) * stft.hop_length
        context = Mixture(buffer[None, None], stft, _spectra=spectra, frame_mask=(centers >= 0) & (centers <= end))
        state = StreamingState(cache, self._left_context, self.chunk_size, self._lookahead_frames, is_last=False)
        return _FixedShapeChunk(context, state, separator.time_domain)

    def _create_cache_template(self, enrollment: Tensors, chunker: StreamChunker) -> StreamingCache:
        """Return a mid-stream cache, for its structure and shapes. An ordinary first chunk fills it."""
        features, enrollment_cache = unpack_enrollment(self._model, enrollment)
        silence = np.zeros((1, self._left_context + self.chunk_size + self._right_context), np.float32)
        (chunk,) = chunker.split(silence, is_last=False)
        state = chunk.streaming_state
        assert state is not None
        state.carry.update(enrollment_cache)
        context = Mixture(torch.from_numpy(chunk.waveform)[None], self._model.config.separator.grid)
        self._model.separate(StreamingChunk(context, state, 0), features)
        cache = {owner: entry for owner, entry in state.carry.items() if owner not in enrollment_cache}
        if self._model.config.output_gain is None:
            cache[_GAIN_KEY] = create_gain_tensors(self._model.config.sampling_rate)
        zero = torch.zeros(1, dtype=torch.int64)
        return self._separate(torch.from_numpy(silence[0]), zero, zero, enrollment, cache)[1]

    def _flatten_cache(self, cache: StreamingCache) -> Tensors:
        return {
            f"state.{self._module_names.get(owner, str(owner).replace(' ', '_'))}.{index}": leaf
            for owner, entry in cache.items()
            for index, leaf in enumerate(_flatten_entry(entry))
        }
