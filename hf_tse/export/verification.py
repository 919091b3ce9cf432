"""Runs exported files in onnxruntime and compares them with torch, on signals that were not traced."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from ..inference.extraction import GainEstimator
from ..modeling_tse import TSEForExtraction
from .stream import NEXT_PREFIX, StreamStep

MIN_SNR_DB = 60
ENROLL_FILE, EXTRACT_FILE, STREAM_FILE = "enroll.onnx", "extract.onnx", "stream.onnx"
# Seconds of mixture and of enrollment: less than a frame, whole frames, and neither.
_TEST_DURATIONS = ((0.004, 0.25), (0.256, 1.7), (1.2377, 0.6131))
# Relative to the mixture. A fitted gain near zero results from sums that cancel, so it is imprecise in any runtime.
_FITTED_ENERGY_FLOOR = 1e-4

type Arrays = dict[str, np.ndarray]
type Graph = Callable[[Arrays], Arrays]


def generate_test_signal(seconds: float, sampling_rate: int, seed: int) -> np.ndarray:
    """Return a modulated sawtooth wave with noise, (1, samples)."""
    rng, times = np.random.default_rng(seed), np.arange(round(seconds * sampling_rate)) / sampling_rate
    cycles = rng.uniform(100, 220) * (times + 0.01 * np.sin(9 * times))
    sawtooth = (cycles % 1 - 0.5) * (1.2 + np.sin(20 * times))
    return (0.1 * sawtooth + rng.normal(0, 0.01, len(times))).astype(np.float32)[None]


def compute_snr_db(actual: np.ndarray, expected: np.ndarray, energy_floor: float = 0) -> float:
    """Return -inf if `actual` has another shape or is not finite."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return -np.inf
    error, energy = (np.square(signal, dtype=np.float64).sum() for signal in (actual - expected, expected))
    return np.inf if error == 0 else float(10 * np.log10(max(max(energy, energy_floor) / error, 1e-30)))


def _load_graph(path: Path) -> Graph:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def run_stream(graph: Graph, step: StreamStep, mixture: np.ndarray, enrollment: Arrays) -> np.ndarray:
    """Pass `mixture`, (1, samples), through `graph` chunk by chunk, and remove the delay."""
    state, output_chunks = {name: zeros.numpy() for name, zeros in step.initial_state.items()}, []
    for start in range(0, mixture.shape[1] + step.delay, step.chunk_size):
        samples = mixture[:, start : start + step.chunk_size]
        chunk = np.pad(samples, ((0, 0), (0, step.chunk_size - samples.shape[1])))
        outputs = graph({"chunk": chunk, "chunk_length": np.array([samples.shape[1]])} | enrollment | state)
        state = {name: outputs[NEXT_PREFIX + name] for name in state}
        output_chunks.append(outputs["audio"])
    return np.concatenate(output_chunks, 1)[:, step.delay : step.delay + mixture.shape[1]]


def compute_expected(model: TSEForExtraction, mixture: np.ndarray, enrollment: np.ndarray) -> Arrays:
    """Return the audio that each file must output, by file name."""
    audio = model(torch.from_numpy(mixture), enrollment_values=torch.from_numpy(enrollment)).audio_values.numpy()
    if model.config.output_gain is not None:
        return {EXTRACT_FILE: audio, STREAM_FILE: audio}
    estimator = GainEstimator(model.config.sampling_rate)
    estimator.add_mixture(mixture[0])
    gains = estimator.update(audio[0])
    return {EXTRACT_FILE: audio * gains[-1], STREAM_FILE: audio * gains}


def verify_graphs(directory: Path, model: TSEForExtraction, step: StreamStep | None) -> dict[str, float]:
    """Return the lowest SNR in dB of each file that outputs audio, or raise if one is below `MIN_SNR_DB`."""
    rate = model.config.sampling_rate
    enroll, extract = _load_graph(directory / ENROLL_FILE), _load_graph(directory / EXTRACT_FILE)
    runners = {EXTRACT_FILE: lambda mixture, encoded: extract({"mixture": mixture} | encoded)["audio"]}
    if step is not None:
        stream = _load_graph(directory / STREAM_FILE)
        runners[STREAM_FILE] = lambda mixture, encoded: run_stream(stream, step, mixture, encoded)
    snrs = dict.fromkeys(runners, np.inf)
    for seed, (seconds, enrollment_seconds) in enumerate(_TEST_DURATIONS):
        enrollment = generate_test_signal(enrollment_seconds, rate, seed)
        interferer = generate_test_signal(seconds, rate, seed + len(_TEST_DURATIONS))
        mixture = generate_test_signal(seconds, rate, seed) + interferer
        encoded, expected = enroll({"enrollment": enrollment}), compute_expected(model, mixture, enrollment)
        if not np.isfinite(expected[EXTRACT_FILE]).all():
            raise InputError("This model cannot be exported: its output is not finite, so its weights are corrupt.")
        energy_floor = _FITTED_ENERGY_FLOOR * np.square(mixture).sum() if model.config.output_gain is None else 0
        for name, run in runners.items():
            snrs[name] = min(snrs[name], compute_snr_db(run(mixture, encoded), expected[name], energy_floor))
            if snrs[name] < MIN_SNR_DB:
                raise InputError(
                    f"This model cannot be exported: on {seconds} s of audio, {name} agrees with torch to "
                    f"{snrs[name]:.0f} dB, and {MIN_SNR_DB} dB is required."
                )
    for name, run in runners.items():
        if not np.isfinite(run(np.zeros((1, rate // 10), np.float32), encoded)).all():
            raise InputError(f"This model cannot be exported: the output of {name} is not finite on silence.")
    return snrs
