"""Corpus readers, and `write_corpus`, which saves a corpus as a Hugging Face dataset."""

from .corpus import Corpus, Entry
from .hub import push_corpus
from .kaldi import kaldi
from .librimix import librimix
from .librispeech import librispeech
from .manifest import manifest
from .spatial import spatial
from .voxceleb2 import voxceleb2mix
from .wesep import wesep
from .writing import write_corpus

__all__ = [
    "Corpus",
    "Entry",
    "kaldi",
    "librimix",
    "librispeech",
    "manifest",
    "push_corpus",
    "spatial",
    "voxceleb2mix",
    "wesep",
    "write_corpus",
]
