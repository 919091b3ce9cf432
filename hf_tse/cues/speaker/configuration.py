"""The config of the speaker cue."""

from huggingface_hub.dataclasses import strict

from ...conditioning import STFT, FeatureSpec
from ...errors import check_names
from ..base import CueConfig

_DEFAULT_CHANNELS = {"campplus": 128, "ecapa_tdnn": 512, "resnet": 32, "small_resnet": 48, "tdnn": 192}
RESNET_REDUCTION = 8
BOTTLENECK_EXPANSION = 4
CAMPPLUS_DEPTHS = (12, 24, 16)
CAMPPLUS_MEL_REDUCTION = 8
# Each layer of CAM++ adds `backbone_width` divided by this to the channels.
CAMPPLUS_GROWTH_DIVISOR = 4


@strict
class SpeakerConfig(CueConfig):
    """The defaults are the paper's, with WeSpeaker's ECAPA-TDNN.

    Args:
        backbone: The network behind `speaker_embedding` and `contextual`: `ecapa_tdnn`, `resnet` (ResNet34 by
            default), `campplus` (CAM++), `small_resnet` or the small `tdnn`.
        backbone_width: The backbone's channels; by default 512, 32 (in the first stage), 128, 48 and 192.
        freeze_backbone: Do not update the backbone's weights and batch statistics.
        embedding_size: The size of `speaker_embedding`.
        embedding_transform_width: Pass the embedding through a tanh layer of this width, which is never frozen.
        front_end: The backbone's input: `kaldi` fbank as in WeSpeaker, `povey` fbank as in 3D-Speaker (Povey's window,
            samples in [-1, 1]), or log mel energies on the separator's STFT: `stft` as in WeSep, or `floored`, which
            ignores the level and background noise.
        pooling: `attentive` or `statistics`. By default only ECAPA-TDNN and `small_resnet` have the first.
        mel_bins: The size of the backbone's input and of `fbank`.
        ecapa_pooled_width: Channels that ECAPA-TDNN pools.
        ecapa_global_context: Whether its pooling receives the clip's mean and standard deviation.
        resnet_depths: Blocks in each of the four stages.
        resnet_bottleneck: Blocks of three convolutions, as in ResNet50 and deeper.
        resnet_second_embedding: A ReLU and a second linear layer after the first.
        tf_map_exponent: TF-Map compares magnitudes raised to this power.
        tf_map_sharpness: The initial value of a learned scale on TF-Map's similarities. None, as in WeSep, leaves
            them unscaled, which makes the weights nearly flat.
        usef_width, usef_heads: Channels of USEF's convolution, and heads of its attention.
        usef_key_size: The approximate size of one head's query, summed over all bins.
        usef_kernel_frames: The length of its convolution in time.
        usef_looks_ahead: Center that convolution in a causal model too, as WeSep does.
        pads_end: See `STFT`. It must be the separator's.
        num_speakers: The number of classes of `SpeakerForClassification`.
    """

    model_type = "tse_speaker"
    feature_names = ("speaker_embedding", "contextual", "fbank", "tf_map", "usef")
    encodes_estimates = True

    backbone: str = "ecapa_tdnn"
    backbone_width: int | None = None
    freeze_backbone: bool = False
    embedding_size: int = 192
    embedding_transform_width: int | None = None
    front_end: str = "kaldi"
    pooling: str | None = None
    mel_bins: int = 80
    ecapa_pooled_width: int = 1536
    ecapa_global_context: bool = True
    resnet_depths: list[int] | tuple[int, ...] = (3, 4, 6, 3)
    resnet_bottleneck: bool = False
    resnet_second_embedding: bool = False
    tf_map_exponent: float | int = 1.0
    tf_map_sharpness: float | int | None = None
    usef_width: int = 64
    usef_heads: int = 4
    usef_key_size: int = 512
    usef_kernel_frames: int = 3
    usef_looks_ahead: bool = False
    pads_end: bool = True
    num_speakers: int = 0

    @property
    def grid(self) -> STFT:
        return STFT(self.n_fft, self.hop_length, self.pads_end, self.window_shape)

    @property
    def channels(self) -> int:
        return _DEFAULT_CHANNELS[self.backbone] if self.backbone_width is None else self.backbone_width

    @property
    def frame_size(self) -> int:
        """The size of the backbone's frame-level output."""
        if self.backbone == "resnet":
            expansion = BOTTLENECK_EXPANSION if self.resnet_bottleneck else 1
            return expansion * self.channels * RESNET_REDUCTION * -(-self.mel_bins // RESNET_REDUCTION)
        if self.backbone == "small_resnet":
            return self.channels * 32 // 3
        channels = self.channels
        for depth in CAMPPLUS_DEPTHS if self.backbone == "campplus" else ():
            channels = (channels + depth * self.channels // CAMPPLUS_GROWTH_DIVISOR) // 2
        return channels

    @property
    def uses_attentive_pooling(self) -> bool:
        return self.pooling == "attentive" if self.pooling else self.backbone in ("ecapa_tdnn", "small_resnet")

    @property
    def usef_future_frames(self) -> int:
        return self.usef_kernel_frames // 2 if self.usef_looks_ahead or not self.causal else 0

    def describe(self, feature: str) -> FeatureSpec:
        usef_lookahead = self.usef_future_frames * self.hop_length if self.causal else None
        return {
            "speaker_embedding": FeatureSpec("vector", self.embedding_size),
            "contextual": FeatureSpec("sequence", self.frame_size),
            "fbank": FeatureSpec("sequence", self.mel_bins),
            "tf_map": FeatureSpec("map", 1),
            "usef": FeatureSpec("map", 2 * self.usef_width, lookahead=usef_lookahead),
        }[feature]

    def validate_sizes(self) -> None:
        check_names([self.backbone], _DEFAULT_CHANNELS, "speaker backbone")
        check_names([self.front_end], ("kaldi", "povey", "stft", "floored"), "speaker front end")
        check_names([self.pooling or "statistics"], ("attentive", "statistics"), "pooling")
        if self.backbone in ("tdnn", "campplus") and self.uses_attentive_pooling:
            raise ValueError(f"The `{self.backbone}` backbone has no attentive pooling.")
        if self.backbone == "small_resnet" and not self.uses_attentive_pooling:
            raise ValueError("The `small_resnet` backbone only has attentive pooling.")
        self.require_positive("channels", "embedding_size", "mel_bins", "ecapa_pooled_width", "tf_map_exponent")
        self.require_positive("usef_width", "usef_heads", "usef_key_size", "usef_kernel_frames")
        if self.backbone == "ecapa_tdnn" and self.channels % 8:
            raise ValueError(f"ECAPA-TDNN's `backbone_width` must be a multiple of 8, got {self.channels}.")
        if self.backbone == "campplus" and self.channels % CAMPPLUS_GROWTH_DIVISOR:
            raise ValueError(f"CAM++'s `backbone_width` must be a multiple of 4, got {self.channels}.")
        if len(self.resnet_depths) != 4 or min(self.resnet_depths) < 1:
            raise ValueError(f"`resnet_depths` must be four positive numbers, got {self.resnet_depths}.")
        if self.usef_width % self.usef_heads:
            raise ValueError(f"`usef_width` ({self.usef_width}) must be a multiple of `usef_heads`.")
