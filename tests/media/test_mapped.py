import re
from pathlib import Path

import numpy as np
import pytest

from hf_tse.media import mapped
from hf_tse.media.mapped import collect_frames, copy_and_release

STATUS = Path("/proc/self/status")


def get_resident_kb():
    return int(re.search(r"VmRSS:\s*(\d+)", STATUS.read_text())[1])


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's count of resident pages")
def test_copied_pages_are_released():
    frames = collect_frames([np.ones((256, 64, 64), np.uint8)] * 40, 64)
    before = get_resident_kb()
    assert all(copy_and_release(block).all() for block in np.split(frames, 80))
    assert get_resident_kb() - before < 20_000


@pytest.mark.parametrize("copy_on_write", [False, True])
def test_changes_to_a_mapped_array_are_kept(copy_on_write, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_MAX_BUFFERED_BYTES", 10)
    np.save(tmp_path / "a.npy", ones := np.ones((9, 64, 64), np.uint8))
    frames = np.load(tmp_path / "a.npy", "c") if copy_on_write else collect_frames([ones], 64)
    frames[5:] = 0
    assert [copy_and_release(frame).max() for frame in frames] == [1] * 5 + [0] * 4
