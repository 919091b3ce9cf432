import io
import json
import os
import secrets
import socket
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil
import pytest
import soundfile

import hf_tse
from hf_tse.cli import main
from hf_tse.demo import running
from hf_tse.demo.backend import EXAMPLE_DIRECTORY, write_example
from hf_tse.demo.cue_fields import BY_SPAN, mark_end, mark_start
from tests import tiny
from tests.tiny.cues.spatial import simulate_plane_wave
from tests.tiny.voices import RATE, compute_snr_db


def encode_wav(samples):
    soundfile.write(file := io.BytesIO(), samples.T, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def as_file(path):
    return {"path": str(path), "meta": {"_type": "gradio.FileData"}}


class DemoClient(httpx.Client):
    """Sends the requests of the page."""

    def __init__(self, address):
        super().__init__(base_url=address, timeout=60, trust_env=False)
        self.config = self.get("config").json()
        self.props = {item["id"]: item["props"] | {"type": item["type"]} for item in self.config["components"]}

    def upload(self, name, content):
        return as_file(self.post("gradio_api/upload", files={"files": (name, content)}).json()[0])

    def submit(self, fields):
        """`fields` are keyed by a prefix of their label, or by their type."""
        event = max(self.config["dependencies"], key=lambda event: len(event["inputs"]))
        data = []
        for props in map(self.props.get, event["inputs"]):
            matches = [
                value for name, value in fields.items() if (props.get("label") or props["type"]).startswith(name)
            ]
            data.append(matches[0] if matches else props.get("value"))
        self.session = {"session_hash": secrets.token_hex(4)}
        return self.post("gradio_api/queue/join", json={"data": data, "fn_index": event["id"]} | self.session)

    def extract(self, fields):
        """Return the error message, or else the extracted audio."""
        self.submit(fields).raise_for_status()
        with self.stream("GET", "gradio_api/queue/data", params=self.session) as stream:
            messages = (json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:"))
            error, _, voice, *_ = next(item for item in messages if item["msg"] == "process_completed")["output"][
                "data"
            ]
        return error.get("value") or soundfile.read(io.BytesIO(self.get(voice["url"]).content))[0]


@pytest.fixture(scope="module")
def all_cues_pipeline():
    return tiny.Case("fullband", ["tf_map", "cdf", "viseme", "keywords"]).pipeline()


@pytest.fixture(scope="module")
def client(all_cues_pipeline, free_port):
    with (
        running(all_cues_pipeline, port=free_port(), max_upload_mb=0.5, max_minutes=0.05) as address,
        closing(DemoClient(address)) as client,
    ):
        yield client


def test_each_cue_matches_the_pipeline(client, all_cues_pipeline):
    sample = tiny.make_sample(["speaker", "spatial", "visual"], 0.6)
    np.save(lips := io.BytesIO(), sample["lips"])
    clip = client.upload("clip.wav", encode_wav(sample["enrollment"]))
    fields = {"Recording": client.upload("mix.wav", encode_wav(sample["mixture"])), "Format": "wav"}
    by_clip = {"Enrollment clip": clip, "Enrollment span": "0-0.5"}
    others = {"Azimuth": "−30°", "Elevation": " 10", "Keywords": "hello", "Where to look": "0:00-0:00.5"}
    for values, cues in [
        (by_clip, {"enrollment": sample["enrollment"]}),
        (by_clip | {"radio": BY_SPAN}, {"enrollment_span": (0, 0.5)}),
        (
            others | {"Mouth": client.upload("lips.npy", lips.getvalue())},
            {"direction": (-30, 10), "keywords": "hello", "keywords_span": (0, 0.5), "lips": sample["lips"]},
        ),
    ]:
        expected = all_cues_pipeline(sample["mixture"], sampling_rate=RATE, **cues)["audio"]
        assert compute_snr_db(client.extract(fields | values), expected) > 80


@pytest.mark.parametrize(
    ("content", "fields", "message"),
    [
        (None, {"Keywords": "hello"}, "There is no recording"),
        (0.5, {"Keywords": "  ", "Which face": "0"}, "Nothing says whom to extract"),
        (b"text", {"Keywords": "hello"}, "The recording 'mix.wav' cannot be read as audio"),
        (4, {"Keywords": "hello"}, "The recording 'mix.wav' is longer than this page's limit of 0.05 min"),
        (0.5, {"radio": BY_SPAN, "Enrollment span": "0:12-0:20"}, "“Enrollment span” 12 to 20 s is outside"),
        (0.5, {"Azimuth": "track.csv"}, "The azimuth must be a number"),
        (0.5, {"Azimuth": "30"}, "The mixture has 1 channel"),
    ],
)
def test_invalid_input_shows_error_message(client, content, fields, message):
    if content is not None:
        content = content if isinstance(content, bytes) else encode_wav(tiny.make_sample([], content)["mixture"])
        fields = fields | {"Recording": client.upload("mix.wav", content)}
    assert client.extract(fields).startswith(message)


def test_large_upload_is_rejected(client):
    assert client.post("gradio_api/upload", files={"files": ("big.wav", bytes(2**19 + 1))}).status_code == 413


def test_only_uploads_are_accepted_and_served(client, tmp_path):
    (private := tmp_path / "private.wav").write_bytes(encode_wav(np.zeros(RATE)))
    uploaded = Path(client.upload("mine.wav", b"mine")["path"])
    assert client.get(f"gradio_api/file={uploaded}").content == b"mine"
    relative_path = uploaded.parent / os.path.relpath(private, uploaded.parent)
    for path in (private, relative_path, f"{client.base_url}theme.css"):
        for response in (
            client.get(f"gradio_api/file={str(path).replace('..', '%2E%2E')}"),
            client.submit({"Recording": as_file(path), "Keywords": "hello"}),
        ):
            assert response.status_code == 403 and "only files that were uploaded" in response.text
    assert client.get("config", headers={"host": "other.invalid"}).status_code == 403


def test_server_is_private_despite_environment_and_deletes_uploads(extract, free_port, monkeypatch, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    monkeypatch.setenv("GRADIO_ALLOWED_PATHS", str(tmp_path))
    monkeypatch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")
    monkeypatch.setenv("GRADIO_SHARE", "true")
    monkeypatch.setattr("gradio.networking.setup_tunnel", lambda **_: pytest.fail("It made a public link."))
    with running(extract, port=(port := free_port())) as address, closing(DemoClient(address)) as client:
        listening = [item.laddr for item in psutil.Process().net_connections() if item.status == "LISTEN"]
        assert {item.ip for item in listening if item.port == port} == {"127.0.0.1"}
        assert client.config["analytics_enabled"] is False
        assert client.get(f"gradio_api/file={tmp_path / 'private.txt'}").status_code == 403
        assert not any(props.get("label") == "Keywords" for props in client.props.values())
        directory = Path(client.upload("mine.wav", b"mine")["path"]).parents[1]
        assert os.name == "nt" or directory.stat().st_mode & 0o077 == 0
    assert not directory.exists()


def test_port_in_use_is_reported(extract):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(hf_tse.InputError, match=f"port {port} .* in use"), running(extract, port=port):
            pass


def test_spans_are_marked_at_playback_position():
    spans = None
    for mark, seconds in [(mark_end, 2), (mark_start, 9), (mark_start, 59.97), (mark_end, 70), (mark_end, 3601.26)]:
        spans = mark(SimpleNamespace(playback_position=seconds), spans)
    assert spans == "0:00-0:02, 1:00-1:00:01.3"


def test_example_is_the_repository_audio(tmp_path):
    values = write_example(tiny.build_config("fullband", ["tf_map"]), "a", tmp_path)
    for field, name in {"mixture": "mixture.flac", "enrollment": "enrollment_a.flac"}.items():
        assert Path(values[field]).read_bytes() == (Path(__file__).parents[2] / "examples" / name).read_bytes()


def test_array_example_matches_its_azimuth(tmp_path):
    values = write_example(tiny.build_config("fullband", ["cdf"]), "b", tmp_path)
    assert values.keys() == {"mixture", "azimuth"}
    source_a, source_b = (soundfile.read(EXAMPLE_DIRECTORY / f"target_{speaker}.flac")[0] for speaker in "ab")
    expected = simulate_plane_wave(source_a, 30) + simulate_plane_wave(source_b, float(values["azimuth"]))
    assert compute_snr_db(soundfile.read(values["mixture"])[0].T, expected) > 60


def test_missing_extra_is_reported(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gradio", None)
    monkeypatch.delitem(sys.modules, "hf_tse.demo")
    assert main(["demo"]) == 1
    assert 'pip install "hf_tse[demo]"' in capsys.readouterr().err
