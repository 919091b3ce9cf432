"""Extract a voice with the files that `hf-tse export` wrote. It needs only onnxruntime and numpy.

python run_onnx.py DIRECTORY mixture.wav enrollment.wav voice.wav [--stream]
"""

import argparse
import wave
from pathlib import Path

import numpy as np
import onnxruntime

FULL_SCALE = 2**15
DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}

Arrays = dict[str, np.ndarray]


class Graph:
    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.inputs = {argument.name: argument for argument in self.session.get_inputs()}
        self.outputs = [argument.name for argument in self.session.get_outputs()]

    def __call__(self, inputs: Arrays) -> Arrays:
        return dict(zip(self.outputs, self.session.run(None, inputs), strict=True))


def run_offline(graph: Graph, mixture: np.ndarray, encoded: Arrays) -> np.ndarray:
    return graph({"mixture": mixture[None]} | encoded)["audio"][0]


def run_stream(graph: Graph, mixture: np.ndarray, encoded: Arrays) -> np.ndarray:
    """Process `mixture` chunk by chunk. Empty chunks after its end flush the delayed samples."""
    size, delay = graph.inputs["chunk"].shape[1], int(graph.metadata["delay"])
    state = {
        name: np.zeros(argument.shape, DTYPES[argument.type])
        for name, argument in graph.inputs.items()
        if name.startswith("state.")
    }
    output_chunks = []
    for start in range(0, len(mixture) + delay, size):
        samples = mixture[start : start + size]
        chunk = np.pad(samples, (0, size - len(samples)))
        outputs = graph({"chunk": chunk[None], "chunk_length": np.array([len(samples)], np.int64)} | encoded | state)
        state = {name: outputs[f"next_{name}"] for name in state}
        output_chunks.append(outputs["audio"][0])
    return np.concatenate(output_chunks)[delay : delay + len(mixture)]


def read_wav(path: Path, rate: int, min_seconds: float = 0) -> np.ndarray:
    message = f"{path} must be a 16-bit mono WAV file at {rate} Hz: ffmpeg -i IN -ac 1 -ar {rate} OUT.wav"
    try:
        with wave.open(str(path)) as file:
            if (file.getsampwidth(), file.getnchannels(), file.getframerate()) != (2, 1, rate):
                raise ValueError(message)
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    except wave.Error, EOFError:
        raise ValueError(message) from None
    if len(samples) < max(min_seconds * rate, 1):
        raise ValueError(f"{path} is too short: {len(samples) / rate:.2f} s.")
    return samples.astype(np.float32) / FULL_SCALE


def write_wav(path: Path, samples: np.ndarray, rate: int) -> None:
    """Reduce the gain if the samples would clip."""
    scale = min(FULL_SCALE, (FULL_SCALE - 1) / max(np.abs(samples).max(), 0.5))
    with path.open("xb") as stream, wave.open(stream, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples * scale).round().astype(np.int16).tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("directory", "mixture", "enrollment", "output"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--stream", action="store_true", help="process chunk by chunk, with a causal model")
    options = parser.parse_args()
    try:
        if options.output.exists():
            raise ValueError(f"{options.output} exists already.")
        enroll = Graph(options.directory / "enroll.onnx")
        if options.stream and not (options.directory / "stream.onnx").exists():
            raise ValueError(f"{options.directory} has no stream.onnx, which only a causal model gives.")
        rate = int(enroll.metadata["sampling_rate"])
        mixture, enrollment = read_wav(options.mixture, rate), read_wav(options.enrollment, rate, 0.25)
        if not enrollment.any():
            raise ValueError(f"{options.enrollment} is silent.")
        encoded = enroll({"enrollment": enrollment[None]})
        run, name = (run_stream, "stream.onnx") if options.stream else (run_offline, "extract.onnx")
        write_wav(options.output, run(Graph(options.directory / name), mixture, encoded), rate)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
