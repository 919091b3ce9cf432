import sys
from importlib.machinery import ModuleSpec
from itertools import product
from types import ModuleType

import numpy as np
import pytest
import scipy.signal
import torch
from huggingface_hub.errors import StrictDataclassError
from hypothesis import given
from hypothesis import strategies as st

from hf_tse import TSEConfig, TSEProcessor
from hf_tse.data.rooms import RoomSettings, sample_room, simulate_impulse_responses, spatialise
from hf_tse.data.settings import DataSettings
from hf_tse.errors import InputError

pra = pytest.importorskip("pyroomacoustics")

RATE = 16000
TETRAHEDRON = [[0, 0, 0], [0.08, 0, 0], [0, 0.08, 0], [0, 0, 0.08]]


def make_noise(sources, length=4000):
    return np.random.default_rng(0).standard_normal((sources, length), np.float32)


def measure_delay(later, earlier):
    """In samples, to a sixteenth, by GCC-PHAT."""
    cross = np.fft.rfft(later) * np.fft.rfft(earlier).conj()
    correlation = np.fft.fftshift(np.fft.irfft(cross / abs(cross), 16 * len(later)))
    return (correlation.argmax() - len(correlation) // 2) / 16


@pytest.mark.parametrize("rt60", [0.1, 0.3, 0.5, 1.0])
def test_measured_rt60_matches_the_setting(rt60):
    rng, measured = np.random.default_rng(0), []
    for _ in range(10):
        room = sample_room(1, RoomSettings(rt60_seconds=(rt60, rt60)), rng)
        response = simulate_impulse_responses(room, RATE, rng)[0, 0]
        measured.append(pra.experimental.measure_rt60(response, RATE, decay_db=30))
    assert np.median(measured) == pytest.approx(rt60, rel=0.08)
    assert measured == pytest.approx([rt60] * 10, rel=0.25)


@pytest.mark.parametrize("rt60", [0, 0.15])
def test_delays_between_microphones_are_those_of_the_reported_directions(rt60):
    settings = RoomSettings(rt60_seconds=(rt60, rt60), distance_metres=(1, 1.5), mic_positions=TETRAHEDRON)
    result = spatialise(make_noise(6), settings, RATE, np.random.default_rng(1))
    for image, (azimuth, elevation) in zip(result.images, np.radians(result.directions), strict=True):
        towards = [np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)]
        expected = -result.mic_positions @ towards / 343 * RATE
        assert [measure_delay(channel, image[0]) for channel in image] == pytest.approx(expected, abs=0.25)


def test_the_late_field_is_diffuse():
    rng = np.random.default_rng(0)
    room = sample_room(8, RoomSettings(rt60_seconds=(1, 1)), rng)
    late = simulate_impulse_responses(room, RATE, rng)[..., 1600:]
    late = late * 10 ** (3 * np.arange(late.shape[-1]) / RATE)
    frequency, spectra = scipy.signal.csd(late[:, :1], late, RATE, nperseg=128)
    coherence = spectra[:, 3].mean(0).real / spectra[:, 0].mean(0).real
    assert coherence == pytest.approx(np.sinc(2 * frequency * 0.1 / 343), abs=0.1)


def test_late_field_continues_the_power_of_the_images():
    rng, steps = np.random.default_rng(0), []
    for _ in range(10):
        room = sample_room(1, RoomSettings(rt60_seconds=(0.5, 0.5)), rng)
        power = np.square(simulate_impulse_responses(room, RATE, rng)[0, :, int(room.arrival_seconds.max() * RATE) :])
        steps.append(10 * np.log10(power[:, 640:960].sum() / power[:, 160:480].sum()))
    assert np.mean(steps) == pytest.approx(-60 * 0.03 / 0.5, abs=1.5)


@given(st.integers(0, 2**32))
def test_rooms_satisfy_the_settings(seed):
    room = sample_room(3, RoomSettings(), np.random.default_rng(seed))
    positions = np.vstack([room.microphones, room.sources])
    distances = np.linalg.norm(room.sources - room.microphones.mean(0), axis=1)
    assert (positions >= 0.5).all() and (positions <= room.size - 0.5).all()
    assert (distances >= 0.5).all() and (distances <= 5).all() and 0.1 <= room.rt60_seconds <= 0.5


def test_rooms_take_the_models_array_unless_they_name_one():
    config = TSEConfig.compose("bsrnn", ["cdf"], cue_configs={"spatial": {"mic_positions": TETRAHEDRON}})
    preparers, custom = TSEProcessor.from_config(config).preparers, {"mic_positions": TETRAHEDRON[::-1]}
    assert DataSettings().for_model(preparers).room_settings.mic_positions == TETRAHEDRON
    assert DataSettings(room=custom).for_model(preparers).room == custom
    assert DataSettings().for_model(TSEProcessor.from_config(TSEConfig()).preparers).room is None


def test_images_depend_on_the_seed_alone():
    first, other, again = (spatialise(make_noise(2), RoomSettings(), RATE, np.random.default_rng(n)) for n in (0, 1, 0))
    assert first.images.shape == (2, 4, 4000) and first.images.dtype == np.float32
    assert np.array_equal(first.images, again.images) and not np.allclose(first.images, other.images)


@pytest.mark.parametrize("rate", [8000, 48000])
def test_one_microphone_keeps_level_timing_and_silence(rate):
    sources = make_noise(3) * np.float32([[1], [1e-6], [0]])
    settings = RoomSettings(mic_positions=[[0, 0, 0]], distance_metres=(1, 1))
    images = spatialise(sources, settings, rate, np.random.default_rng(0)).images[:, 0]
    assert np.linalg.norm(images, axis=1) == pytest.approx(np.linalg.norm(sources, axis=1), rel=1e-4)
    assert abs(measure_delay(images[0], sources[0])) <= 0.6


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rt60_seconds": [0.5, 0.1]}, "rt60_seconds"),
        ({"rt60_seconds": [100, 500]}, "from 0 to 10"),
        ({"mic_positions": [[0, 0, 0], [50, 0, 0]]}, "in meters"),
        ({"mic_positions": [[0, 0]]}, "x, y and z"),
        ({"largest_metres": [2, 2, 2]}, "no larger"),
        ({"distance_metres": [20, 30]}, "do not fit"),
        ({"simulator": "gpurir"}, "gpuRIR"),
    ],
)
def test_impossible_settings_name_the_cause(settings, cause):
    with pytest.raises((InputError, StrictDataclassError), match=cause):
        spatialise(make_noise(1), RoomSettings(**settings), RATE, np.random.default_rng(0))


@pytest.fixture
def gpurir(monkeypatch):
    """A mock of gpuRIR with its signatures, image numbering, scale and rounding of lengths, on the CPU."""

    def simulate(room_sz, beta, pos_src, pos_rcv, nb_img, Tmax, fs, Tdiff=None):
        assert len(beta) == 6 and Tdiff is None
        module.calls += 1
        indices = np.array(list(product(*(np.arange(count) - count // 2 for count in nb_img))))
        images = np.where(indices % 2, (indices + 1) * room_sz - pos_src[:, None], indices * room_sz + pos_src[:, None])
        meters = np.linalg.norm(images[:, None] - pos_rcv[:, None], axis=-1)
        length = int(np.ceil(Tmax * fs))
        offsets = np.arange(length + length % 2) - meters[..., None] / 343 * fs
        pulses = np.sinc(offsets) * np.cos(np.pi * offsets / (0.008 * fs)) ** 2 * (abs(offsets) < 0.004 * fs)
        return np.einsum("smi,smit->smt", beta[0] ** abs(indices).sum(1) / (4 * np.pi * meters), pulses)

    module = ModuleType("gpuRIR")
    module.__spec__, module.calls, module.simulateRIR = ModuleSpec("gpuRIR", None), 0, simulate
    module.t2n = lambda T, rooms_sz: [int(count) for count in np.ceil(2 * T * 343 / np.array(rooms_sz))]
    monkeypatch.setitem(sys.modules, "gpuRIR", module)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    return module


def test_gpurir_is_used_where_installed_and_gives_the_same_room(gpurir):
    automatic, reference = (
        spatialise(make_noise(2), RoomSettings(simulator=name), 8000, np.random.default_rng(0)).images
        for name in ("auto", "pyroomacoustics")
    )
    assert gpurir.calls == 1
    assert np.linalg.norm(automatic - reference) < 0.1 * np.linalg.norm(reference)


def test_loader_worker_does_not_use_gpurir(gpurir, monkeypatch):
    monkeypatch.setattr(torch.utils.data, "get_worker_info", object)
    spatialise(make_noise(1), RoomSettings(), RATE, np.random.default_rng(0))
    assert gpurir.calls == 0
    with pytest.raises(InputError, match="loader worker"):
        spatialise(make_noise(1), RoomSettings(simulator="gpuRIR"), RATE, np.random.default_rng(0))
