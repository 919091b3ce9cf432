import multiprocessing
import os
import signal

import pytest

from hf_tse import InputError
from hf_tse.utils.files import (
    InputFiles,
    remove_stale_temporary_directories,
    write_directory_atomically,
    write_file_atomically,
)


@pytest.mark.parametrize("exists", [False, True])
def test_second_writer_to_a_directory_is_rejected(tmp_path, exists):
    output = tmp_path if exists else tmp_path / "out"
    with pytest.raises(InputError, match="exists already"), write_directory_atomically(output) as slow:
        (slow / "config.json").write_text("slow")
        with write_directory_atomically(output) as fast:
            (fast / "config.json").write_text("fast")
    assert [path.read_text() for path in tmp_path.rglob("*") if path != output] == ["fast"]


@pytest.mark.parametrize("exists", [False, True])
def test_failed_write_leaves_no_files(exists, tmp_path):
    output = tmp_path / "out"
    if exists:
        output.mkdir()
    with pytest.raises(OSError, match="full"), write_directory_atomically(output) as directory:
        (directory / "config.json").touch()
        raise OSError("The disk is full.")
    assert list(tmp_path.rglob("*")) == ([output] if exists else [])


def write_output(output, is_directory, kill=False):
    with write_directory_atomically(output) if is_directory else write_file_atomically(output, False) as path:
        (path / "audio" if is_directory else path).write_text("audio")
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_directory", [False, True])
def test_next_write_removes_temporary_directory_of_killed_process(tmp_path, is_directory):
    process = multiprocessing.get_context("fork").Process(
        target=write_output, args=(tmp_path / "out", is_directory, True)
    )
    process.start()
    process.join()
    assert [path.name[:8] for path in tmp_path.iterdir()] == [".hf-tse-"]
    write_output(tmp_path / "out", is_directory)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_temporary_directory_of_running_process_is_kept(tmp_path):
    with write_file_atomically(tmp_path / "out", False) as path:
        path.write_text("audio")
        remove_stale_temporary_directories(tmp_path)
    assert (tmp_path / "out").read_text() == "audio"


def test_inputs_are_protected_under_any_name(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a", "b", "other", "data/c"):
        (tmp_path / name).touch()
    (tmp_path / "symlink").symlink_to(tmp_path / "a")
    os.link(tmp_path / "b", tmp_path / "hardlink")
    with (tmp_path / "b").open("rb") as file:
        sources = {"paths": [str(tmp_path / "a"), None, tmp_path / "missing"], "direction": [1.0, 2.0]}
        inputs = InputFiles(sources, file, directories=[tmp_path / "data"])
    for name in ("a", "symlink", "hardlink", "missing", "data/../a", "data/c"):
        with pytest.raises(InputError, match="never replaced"):
            inputs.check_output(tmp_path / name)
    inputs.check_output(tmp_path / "other")
    inputs.check_output(tmp_path / "data/new")
