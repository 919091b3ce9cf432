"""The spatial encoder. Its complex maps are (batch, frames, bins, pairs), and its angles are in radians."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...conditioning import Feature, Mixture
from ...core.batching import group_indices
from ...layers import compute_power
from ..base import CueEncoder, register_cue
from .configuration import MAX_ANY_ARRAY_MICROPHONES, SpatialConfig
from .geometry import SPEED_OF_SOUND
from .processing import DirectionPreparer, check_channels

_POWER_FLOOR = torch.finfo(torch.float32).tiny


def compute_delta_stft(spectra: Tensor, config: SpatialConfig) -> Tensor:
    """Return the complex difference of each microphone pair, from (batch, channels, frames, bins)."""
    return torch.stack([spectra[:, first] - spectra[:, second] for first, second in config.pairs], -1)


def compute_ipd(spectra: Tensor, config: SpatialConfig) -> Tensor:
    """Return exp(i IPD), or zero in silence. The angle itself wraps at ±π, where rounding would decide its sign."""
    phases = [spectrum * (compute_power(spectrum) + _POWER_FLOOR).rsqrt() for spectrum in spectra.unbind(1)]
    return torch.stack([phases[first] * phases[second].conj() for first, second in config.pairs], -1)


def compute_plane_wave_ipd(angles: Tensor, baselines: Tensor, config: SpatialConfig) -> Tensor:
    """Return what `compute_ipd` gives for a far-field source.

    Args:
        angles: (batch, frames, 2): azimuth and elevation.
        baselines: (batch, pairs, 3): the vector from each pair's second microphone to its first.
    """
    azimuth, elevation = angles.unbind(-1)
    direction = torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], -1)
    # Not a matmul, which autocast would run in low precision.
    time_differences = (direction[:, :, None] * baselines[:, None]).sum(-1) / SPEED_OF_SOUND
    frequencies = torch.arange(config.grid.bins, device=angles.device) * (config.sampling_rate / config.n_fft)
    phases = 2 * torch.pi * time_differences[:, :, None] * frequencies[:, None]
    return torch.complex(phases.cos(), phases.sin())


def compute_steered_features(spectra: Tensor, angles: Tensor, positions: Tensor, config: SpatialConfig) -> Tensor:
    """Return (batch, frames, bins, 4) for any array, from its channels after steering them to `angles`.

    The features are the mean phase agreement with channel 0 (two values), the power outside the delay-and-sum beam
    relative to that of diffuse noise, and that diffuse power, which tells how directive the array is in each bin.

    Args:
        spectra: Complex (batch, microphones, frames, bins).
        angles: (batch, frames or 1, 2).
        positions: (batch, microphones, 3).
    """
    steering = compute_plane_wave_ipd(angles, positions - positions[:, :1], config).movedim(-1, 1)
    aligned = spectra * steering.conj()
    phases = aligned * (compute_power(aligned) + _POWER_FLOOR).rsqrt()
    agreement = phases[:, 1:].mean(1) * phases[:, 0].conj()
    residual = 1 - compute_power(aligned.mean(1)) / (compute_power(aligned).mean(1) + 1e-20)

    frequencies = torch.arange(config.grid.bins, device=angles.device) * (config.sampling_rate / config.n_fft)
    distances = (positions[:, :, None] - positions[:, None]).norm(dim=-1)
    coherence = torch.sinc(distances[..., None, None] * (2 * frequencies / SPEED_OF_SOUND))
    gains = [
        (row * (steering * steering[:, index, None].conj()).real).mean(1)
        for index, row in enumerate(coherence.unbind(1))
    ]
    diffuse = ((1 - torch.stack(gains).mean(0)).clamp(min=0) + 1e-3).expand_as(residual)
    features = [
        agreement.real,
        (agreement.imag / diffuse.sqrt() / 2).tanh() * 2,
        ((residual.clamp(min=0) + 1e-3) / diffuse).log() / 1.5,
        diffuse.log() / 3 + 1,
    ]
    return torch.stack(features, -1)


def encode_angles(angles: Tensor, size: int) -> Tensor:
    """(..., 2) to (..., 2 * size) sinusoids. The harmonics are integers, so that 0° and 360° are equal."""
    phases = angles[..., None] * torch.arange(1, size // 2 + 1, device=angles.device)
    return torch.cat([phases.sin(), phases.cos()], -1).flatten(-2)


_CHANNEL_FEATURES = {"ipd": compute_ipd, "delta_stft": compute_delta_stft}


@register_cue
class SpatialEncoder(CueEncoder):
    """Computes any combination of `ipd`, `delta_stft`, `cdf`, `sdf`, `multiply_emb`, `init_state_emb` and `steered`."""

    config: SpatialConfig
    main_input_name = "direction_values"
    preparer_class = DirectionPreparer
    input_names = ("direction_values", "microphone_values")
    masks_padding = True

    def __init__(self, config: SpatialConfig) -> None:
        super().__init__(config)
        if "multiply_emb" in config.feature_specs:
            size = config.embedding_size
            self.embed = nn.Sequential(nn.Linear(2 * config.encoding_size, size), nn.LayerNorm(size), nn.PReLU())
        self.post_init()

    def forward(  # type: ignore[override]
        self,
        direction_values: Tensor | None = None,
        microphone_values: Tensor | None = None,
        direction_lengths: Tensor | None = None,
        microphone_lengths: Tensor | None = None,
    ) -> dict[str, Feature]:
        """Return the track with the array's geometry appended to each row. `relate` computes the actual features.

        Args:
            direction_values: (batch, rows, 3): ascending seconds, then azimuth and elevation in degrees.
            microphone_values: (batch, microphones, 3). By default the config's `mic_positions`.
        """
        if microphone_values is None:
            if direction_values is None:
                return {}
            positions = torch.tensor(self.config.mic_positions, device=direction_values.device)
            microphone_values = positions.expand(len(direction_values), -1, -1)
        features = {}
        for name in self.config.feature_specs:
            geometry = self._encode_geometry(name, microphone_values.float(), microphone_lengths)[:, None]
            if name in _CHANNEL_FEATURES:
                features[name] = Feature(geometry)
            elif direction_values is not None:
                rows = torch.arange(direction_values.shape[1], device=direction_values.device)
                track = torch.cat([direction_values.float(), geometry.expand(-1, len(rows), -1)], -1)
                features[name] = Feature(
                    track, None if direction_lengths is None else rows < direction_lengths[:, None]
                )
        return features

    def _encode_geometry(self, name: str, positions: Tensor, counts: Tensor | None) -> Tensor:
        """Return the pairs' baselines or, for `steered`, the microphone count and the positions at a fixed size."""
        if name != "steered":
            first, second = positions[:, torch.tensor(self.config.pairs)].unbind(2)
            return (first - second).flatten(1)
        if counts is None:
            counts = torch.full((len(positions),), positions.shape[1], device=positions.device)
        padding = max(MAX_ANY_ARRAY_MICROPHONES, self.config.num_microphones) - positions.shape[1]
        return torch.cat([counts[:, None], F.pad(positions, (0, 0, 0, padding)).flatten(1)], 1)

    def relate(self, name: str, kept: Feature, mixture: Mixture) -> Feature:
        if name == "steered":
            return self._compute_steered_map(kept, mixture)
        num_channels = mixture.waveform.shape[1]
        if name in _CHANNEL_FEATURES and num_channels == 1:
            # Cues that were encoded without the mixture, as for a stream, may meet a mono one. The map is then absent.
            values = mixture.spectrum.real.new_zeros(*mixture.spectrum.shape, self.config.describe(name).width)
            return Feature(values, values.new_zeros(values.shape[:2], dtype=torch.bool))
        check_channels(num_channels, self.config.num_microphones)
        if name in _CHANNEL_FEATURES:
            return Feature(torch.view_as_real(_CHANNEL_FEATURES[name](mixture.spectra, self.config)).flatten(-2))
        if name in ("cdf", "sdf"):
            return self._compute_direction_map(name, kept, mixture)
        return self._compute_embedding(name, kept, mixture)

    def _compute_direction_map(self, name: str, track: Feature, mixture: Mixture) -> Feature:
        observed = compute_ipd(mixture.spectra, self.config)
        num_frames = observed.shape[1]
        angles, valid = self._get_frame_angles(track, mixture.start, num_frames)
        baselines = track.values[:, 0, 3:].unflatten(-1, (-1, 3))
        difference = observed * (compute_plane_wave_ipd(angles, baselines, self.config).conj() * valid[..., None, None])
        return Feature(difference.real if name == "cdf" else difference.imag, valid.expand(-1, num_frames))

    def _compute_steered_map(self, track: Feature, mixture: Mixture) -> Feature:
        spectra = mixture.spectra
        angles, valid = self._get_frame_angles(track, mixture.start, spectra.shape[2])
        counts, positions = track.values[:, 0, 3].long().tolist(), track.values[:, 0, 4:].unflatten(-1, (-1, 3))
        # A batch pads smaller arrays with silent channels.
        if spectra.shape[1] < max(counts) or mixture.waveform[:, max(counts) :].any():
            check_channels(spectra.shape[1], max(counts), owner="")
        values = spectra.real.new_zeros(*mixture.spectrum.shape, self.config.describe("steered").width)
        for rows in group_indices(counts):
            count = counts[rows[0]]
            values[rows] = compute_steered_features(
                spectra[rows, :count], angles[rows], positions[rows, :count], self.config
            )
        return Feature(values * valid[..., None, None], valid.expand(-1, spectra.shape[2]))

    def _compute_embedding(self, name: str, track: Feature, mixture: Mixture) -> Feature:
        # Aligned to the recording's frames, with a margin for separator frames that extend beyond the window.
        hop, margin = self.config.hop_length, self.config.n_fft
        start = (mixture.start - margin) // hop * hop
        num_frames = (mixture.waveform.shape[-1] + 2 * margin) // hop + 2
        angles, valid = self._get_frame_angles(track, start, num_frames)
        values = encode_angles(angles, self.config.encoding_size)
        if name == "multiply_emb":
            values = self.embed(values.to(self.dtype))
        return Feature(values.expand(-1, num_frames, -1), valid.expand(-1, num_frames), hop, start)

    def _get_frame_angles(self, track: Feature, start: int, num_frames: int) -> tuple[Tensor, Tensor]:
        """Return the angles of each frame from sample `start`, and their validity. One frame for a fixed direction.

        Each row of the track applies until the next one. Interpolation would not be causal.
        """
        degrees = track.values[..., 1:3]
        if degrees.shape[1] > 1:
            row_starts = (track.values[..., 0] * self.config.sampling_rate).round().long()
            if track.mask is not None:
                row_starts = row_starts.masked_fill(~track.mask, torch.iinfo(torch.long).max)
            centers = start + self.config.hop_length * torch.arange(num_frames, device=row_starts.device)
            rows = torch.searchsorted(row_starts, centers.repeat(len(row_starts), 1), right=True) - 1
            degrees = degrees.take_along_dim(rows.clamp(min=0)[..., None], 1)
        return degrees.nan_to_num().deg2rad(), ~degrees[..., 0].isnan()
