import numpy as np
import pandas as pd
import pytest
import torch

from hf_tse import InputError
from hf_tse.cues.spatial import read_direction, read_mic_positions

TRACK = [[0, 30, 10], [1.5, 45.5, -5]]
PAIR = [[-0.05, 0, 0], [0.05, 0.01, 0]]


@pytest.mark.parametrize("value", [30, 390.0, "30", " 30° ", "−330", [30], (30, None), np.float32(30), {"azimuth": 30}])
def test_azimuth_is_parsed(value):
    assert read_direction(value).tolist() == [[0, 30, 0]]


@pytest.mark.parametrize(
    "value",
    ["30,10", "30 10", "(30, 10)", "[30, 10]", "30°, 10°", torch.tensor([30, 10]), '{"el": 10, "az": 30}', [[30, 10]]],
)
def test_azimuth_and_elevation_are_parsed(value):
    assert read_direction(value).tolist() == [[0, 30, 10]]


@pytest.mark.parametrize(
    "value", [None, np.nan, "", "nan", ",10", [], [None, None], np.full((2, 3), np.nan), [[0, None, 0]]]
)
def test_empty_value_means_no_direction(value):
    assert read_direction(value) is None


@pytest.mark.parametrize(
    "value",
    [
        TRACK[::-1],
        "0,30,10; 1.5,45.5,-5",
        "[(0, 30, 10), (1.5, 45.5, -5)]",
        "(0, 30, 10), (1.5, 45.5, -5)",
        [*TRACK, [np.nan] * 3],
        [torch.tensor(row) for row in TRACK],
        pd.Series(list(np.array(TRACK))).to_numpy(),
        pd.DataFrame(TRACK),
        pd.DataFrame(TRACK, columns=["time", "azimuth", "elevation"]).iloc[:, ::-1],
    ],
)
def test_track_is_parsed(value):
    assert read_direction(value).tolist() == TRACK


@pytest.mark.parametrize(
    "text",
    [
        "0,30,10\n1.5,45.5,-5",
        "0  30 10 \n1.5 45.5 -5\n",
        "# tracker 2\n0\t30\t10\t\n1.5\t45.5\t-5\t\n",
        "\ufeffseconds,azimuth,elevation\r\n0,30,10\r\n,,\r\n1.5,45.5,-5\r\n",
        "Alice, Monday\n\nElevation (°);Time [ms];Azimuth;Note\n10;0;30;door\n-5;1500;45,5;\n",
        'time,az,el\n0:00,30,10\n00:00:01.5,"45,5",-5',
        "# azimuth time_ms elevation\n30 0 10\n45.5 1500 -5",
        "# azimuth time_ms elevation\n30,0,10\n45.5,1500,-5",
        "time (ms) azimuth (deg) elevation (deg)\n0 30 10\n1500 45,5 -5",
        "# azimuth of Alice\n0,30,10\n1.5,45.5,-5",
        "[[0, 30, 10], [1.5, 45.5, -5]]",
        '[{"seconds": 0, "azimuth": 30, "elevation": 10}, {"seconds": 1.5, "azimuth": 45.5, "elevation": -5}]',
        '{"seconds": [0, 1.5], "azimuth": [30, 45.5], "elevation": [10, -5]}',
    ],
)
def test_track_file_is_parsed(text, tmp_path):
    (tmp_path / "30.txt").write_bytes(text.encode())
    assert read_direction(str(tmp_path / "30.txt")).tolist() == TRACK


def test_input_array_is_not_modified():
    track = torch.tensor([[0, -30, 0]], dtype=torch.float64)
    assert read_direction(track)[0, 1] == 330
    assert track[0, 1] == -30


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("left", "does not exist"),
        ("30,100", "elevation of 100"),
        ([1, 0, 0], "rows of"),
        ([[0, 30], [1, 40]], "rows of"),
        ([[0, 30, 0], [1, 40]], "differ in length"),
        ([[0, 30, 0], [0, 90, 0]], "two directions at 0 s"),
        (np.inf, "infinite"),
        (True, "not a number"),
        ({"azimuth": 30, "elevaton": 10}, "elevaton.*Name them seconds, azimuth, elevation"),
    ],
)
def test_invalid_direction_error_names_cause(value, cause):
    with pytest.raises(InputError, match=cause):
        read_direction(value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"time,azimuth\n", "no rows"),
        (b"time,bearing\n0,30", "neither numbers nor a header"),
        (b"time,azimuth\n0,left", "line 2: 'left' is not a number"),
        (b"time,azimuth\n#DIV/0!,30\n1,40", "'#DIV/0!' is not a number"),
        (b'time,azimuth\n0,30\n"1,300",40', "thousands"),
        (b"time;azimuth\n0,5;30\n1.300;40", "thousands"),
        (b"time,azimuth,elevation\n0,5,30,0", "more fields"),
        (b"time azimuth elevation\n0 30 0\n1 10", "fewer fields"),
        (b"\xff\xfe3\x000\x00", "UTF-8"),
    ],
)
def test_invalid_file_error_names_file_and_cause(content, cause, tmp_path):
    (tmp_path / "track.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"track.csv.*{cause}"):
        read_direction(tmp_path / "track.csv")


def test_mic_positions_are_parsed(tmp_path):
    (tmp_path / "array.csv").write_text("name,x (mm),y (mm),z (mm)\nleft,-50,0,0\nright,50,10,0")
    np.save(tmp_path / "array.npy", PAIR)
    for value in (PAIR, str(PAIR), "-0.05,0,0; 0.05,0.01,0", tmp_path / "array.csv", tmp_path / "array.npy"):
        np.testing.assert_allclose(read_mic_positions(value), PAIR)
    assert read_mic_positions(np.nan) is None


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.transpose(PAIR), r"shape \(3, 2\)"),
        (np.multiply(PAIR, 100), "in meters"),
        (np.zeros((2, 3)), "same position"),
        ([[0, 0, 0], [0.1, None, 0]], "empty"),
    ],
)
def test_invalid_mic_positions_error_names_cause(value, cause):
    with pytest.raises(InputError, match=cause):
        read_mic_positions(value)
