"""The base classes of separators, which are independent of cues."""

from typing import ClassVar, Self

from huggingface_hub.dataclasses import strict
from torch import Tensor

from ..conditioning import STFT, Conditioner, Mixture, Site
from ..conditioning.stft import WINDOW_SHAPES
from ..core import BaseConfig, Component, Registry
from ..errors import InputError, check_names


@strict
class SeparatorConfig(BaseConfig):
    """The fields that all separators have.

    Args:
        sampling_rate: In Hz.
        n_fft, hop_length: The STFT, in samples. A time-domain separator uses it only for time-frequency features.
        window_shape: `hann`, or `sine`, which has a narrower main lobe and higher side lobes.
        causal: Whether the output depends only on past samples and on `lookahead` future samples.
        spectrum_width: The number of channels at the `spectrum` site after its injections. Set by `TSEConfig`.
    """

    time_domain: ClassVar[bool] = False
    """Whether the separator uses `Mixture.frames` instead of the STFT."""

    sampling_rate: int = 16000
    n_fft: int = 512
    hop_length: int = 128
    window_shape: str = "hann"
    causal: bool = False
    spectrum_width: int = 2

    @property
    def grid(self) -> STFT:
        return STFT(self.n_fft, self.hop_length, window_shape=self.window_shape)

    @property
    def sites(self) -> dict[str, Site]:
        """The conditioning sites by name: `input`, `bottleneck`, `block.N`, and optionally `spectrum` and `state`."""
        raise NotImplementedError

    @property
    def lookahead(self) -> int:
        """The number of future samples on which an output sample depends, if `causal`."""
        return self.n_fft

    @property
    def enrolls_estimates(self) -> bool:
        """Whether the separator calls `condition.enrolled`, which needs a cue with `encodes_estimates`."""
        return False

    @property
    def requires_array(self) -> bool:
        """Whether the separator beamforms, and so cannot process a mono mixture."""
        return False

    def check_channels(self, num_channels: int) -> None:
        if num_channels == 1 and self.requires_array:
            raise InputError("This model beamforms, so it cannot extract without all of its array's channels.")

    def validate_stft(self) -> None:
        self.require_positive("sampling_rate", "n_fft", "hop_length")
        check_names([self.window_shape], WINDOW_SHAPES, "window shape")
        if self.n_fft % 2 or self.hop_length > self.n_fft // 2:
            raise ValueError(
                f"`n_fft` ({self.n_fft}) must be even and at least twice `hop_length` ({self.hop_length})."
            )


class Separator(Component):
    """Estimates the target from a mixture, calling `condition` at each site of its config.

    Its input is never padded. A causal separator can stream if its stateful layers use `mixture.carry`.
    """

    config: SeparatorConfig

    @property
    def role(self) -> str:
        return "separator"

    def forward(self, mixture: Mixture, condition: Conditioner) -> Tensor:
        """Return the target's waveform, (batch, samples), with the length of the mixture."""
        raise NotImplementedError

    def adapt_from(self, trained: Self) -> None:
        """Remap weights whose meaning changed, after they were copied from `trained`, which has another config."""


SEPARATORS: Registry[Separator] = Registry("separator")
register_separator = SEPARATORS.register
