"""The built-in separators. Importing this package registers them."""

from .band_transformer import BandTransformer, BandTransformerConfig
from .base import SEPARATORS, Separator, SeparatorConfig, register_separator
from .bsrnn import BSRNN, BSRNNConfig
from .conv_tasnet import ConvTasNet, ConvTasNetConfig
from .dpccn import DPCCN, DPCCNConfig
from .fullband import FullBand, FullBandConfig
from .nbc2 import NBC2, NBC2Config
from .tf_gridnet import TFGridNet, TFGridNetConfig

__all__ = [
    "BSRNN",
    "DPCCN",
    "NBC2",
    "SEPARATORS",
    "BSRNNConfig",
    "BandTransformer",
    "BandTransformerConfig",
    "ConvTasNet",
    "ConvTasNetConfig",
    "DPCCNConfig",
    "FullBand",
    "FullBandConfig",
    "NBC2Config",
    "Separator",
    "SeparatorConfig",
    "TFGridNet",
    "TFGridNetConfig",
    "register_separator",
]
