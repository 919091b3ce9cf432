import os
from pathlib import Path

import huggingface_hub
import pytest
import torch
from hypothesis import settings

from tests import tiny

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Tiny models gain nothing from threads.
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def disable_hub(tmp_path_factory):
    """Offline and with an empty cache, the default speaker model is the bundled encoder, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"HF_HUB_OFFLINE": True, "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}.items():
            patch.setenv(name, str(value))
            patch.setattr(huggingface_hub.constants, name, value)
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The directory that holds `data/` and `wesep_parity/`."""
    if "HF_TSE_TEST_DATA" not in os.environ:
        pytest.skip("HF_TSE_TEST_DATA is not set")
    return Path(os.environ["HF_TSE_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    model = tiny.build_model("fullband", ["speaker_embedding", "tf_map"])
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def speech_directory(tmp_path_factory):
    """Three synthetic speakers with three clips each, and a metadata.csv."""
    return tiny.write_speech_directory(tmp_path_factory.mktemp("speech"))
