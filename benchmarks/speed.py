"""Measure time and peak memory of every separator and feature on every execution path. See docs/speed.md.

Each separator has a speaker embedding, and each other feature is on `fullband` if possible. Weights are
random except in the bundled models. The baseline is the same model in float32 on torch's own LSTM and linear layers.
The full grid takes many hours on a CPU: narrow it with the options, or use --quick.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile
import torch
import transformers

import hf_tse
from hf_tse.inference.precision import PRECISIONS
from hf_tse.kernels import plain_layers
from hf_tse.pretrained import list_bundled_models

RATE = 16000
ENROLLMENT_SECONDS = 6
CHUNK_SECONDS = 0.016
BUNDLED = list_bundled_models()
PATHS = ("forward", "pipeline", "command", "stream", "train")
FEATURES = {feature: cue for cue in hf_tse.CUES for feature in hf_tse.CUES[cue].config_class.feature_names}
HEADER = ("model", "path", "audio s", "batch", "time s", "real time", "peak GB", "base s", "base GB", "speedup")
COLUMNS = "{:34} {:9} {:>7} {:>5} {:>9} {:>9} {:>7} {:>9} {:>8} {:>8}"


@dataclass(frozen=True)
class Run:
    directory: str
    path: str
    seconds: float
    batch_size: int
    options: argparse.Namespace
    is_baseline: bool = False

    @property
    def precision(self) -> str:
        return "float32" if self.is_baseline else self.options.precision


def compose_config(name: str, causal: bool) -> hf_tse.TSEConfig:
    separator, feature = name.split("+")
    # Some features do not identify the target.
    names_target = hf_tse.CUES[FEATURES[feature]].config_class().describe(feature).names_target
    return hf_tse.TSEConfig.compose(separator, [feature] if names_target else [feature, "cdf"], {"causal": causal})


def list_models(options: argparse.Namespace) -> Iterator[str]:
    select_all = not (options.separators or options.features or options.bundled)
    if select_all or options.bundled:
        yield from BUNDLED
    if options.separators and options.features:
        yield from map("+".join, product(options.separators, options.features))
        return
    yield from (f"{name}+speaker_embedding" for name in (hf_tse.SEPARATORS if select_all else options.separators))
    other_features = [feature for feature in FEATURES if feature != "speaker_embedding"]
    for feature in other_features if select_all else options.features:
        yield f"{'bsrnn' if feature == 'init_state_emb' else 'fullband'}+{feature}"


def save_model(name: str, causal: bool, directory: str) -> None:
    torch.manual_seed(0)
    if name in BUNDLED:
        model = hf_tse.TSEForExtraction.from_pretrained(hf_tse.bundled(name))
    else:
        model = hf_tse.TSEForExtraction(compose_config(name, causal))
    model.save_pretrained(directory)


def generate_sample(config: hf_tse.TSEConfig, seconds: float) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a random mixture and cues. Speed does not depend on their content."""
    rng = np.random.default_rng(0)
    length = round(seconds * RATE)
    shape = (config.cues["spatial"].num_microphones, length) if "spatial" in config.cues else length
    generators = {
        "speaker": lambda: {"enrollment": rng.normal(0, 0.1, ENROLLMENT_SECONDS * RATE).astype(np.float32)},
        "spatial": lambda: {"direction": 30},
        "visual": lambda: {"lips": rng.integers(1, 256, (round(25 * seconds), 112, 112), np.uint8)},
        "text": lambda: {"keywords": "quarterly figures"},
    }
    cues = {name: value for cue in config.cues for name, value in generators[cue]().items()}
    return rng.normal(0, 0.1, shape).astype(np.float32), cues


def prepare_command(run: Run) -> Callable[[], Any]:
    mixture, cues = generate_sample(hf_tse.TSEConfig.from_pretrained(run.directory), run.seconds)
    soundfile.write(Path(run.directory, "mixture.wav"), mixture.T, RATE)
    if "enrollment" in cues:
        soundfile.write(Path(run.directory, "enrollment.wav"), cues["enrollment"], RATE)
        cues["enrollment"] = Path(run.directory, "enrollment.wav")
    if "lips" in cues:
        np.save(Path(run.directory, "lips.npy"), cues["lips"])
        cues["lips"] = Path(run.directory, "lips.npy")
    flags = cues | {"model": run.directory, "device": run.options.device, "precision": run.precision}
    command = [
        sys.executable,
        "-m",
        "hf_tse",
        "extract",
        f"{run.directory}/mixture.wav",
        "-o",
        f"{run.directory}/out.wav",
    ]
    command += ["--overwrite", "--no-assign", *(f"--{name}={value}" for name, value in flags.items())]
    return lambda: subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": str(run.options.threads)})


def prepare_workload(run: Run) -> Callable[[], Any]:
    """Load the model and return the function to time."""
    if run.path == "command":
        return prepare_command(run)
    extract = transformers.pipeline(
        "target-speaker-extraction",
        model=run.directory,
        device=run.options.device,
        precision=run.precision,
        assign=False,
    )
    model = extract.model
    mixture, cues = generate_sample(model.config, run.seconds)
    samples = [{"mixture": mixture, "sampling_rate": RATE, **cues}] * run.batch_size
    if run.path == "pipeline":
        return lambda: extract(samples, batch_size=run.batch_size, on_error="raise", progress=False)
    if run.path == "stream":
        stream = extract.stream(sampling_rate=RATE, **cues)
        chunks = np.array_split(mixture, round(run.seconds / CHUNK_SECONDS), -1)
        return lambda: (sum(len(stream.push(chunk)) for chunk in chunks), stream.flush())
    inputs = extract.processor(samples, return_tensors="pt").to(model.device)
    if run.path == "forward":
        return torch.inference_mode()(lambda: model(**inputs).audio_values.cpu())
    if run.options.checkpointing and not run.is_baseline:
        model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
    labels = 0.1 * torch.randn(run.batch_size, mixture.shape[-1], device=model.device)

    def run_step() -> float:
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_step


def get_cpu_time() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def measure_run(run: Run) -> tuple[float, float]:
    """Return the shortest time in seconds and the peak memory in GB."""
    options, is_on_gpu = run.options, run.options.device.startswith("cuda")
    torch.set_num_threads(options.threads)
    if not is_on_gpu:
        resource.setrlimit(resource.RLIMIT_DATA, (round(options.memory_gb * 2**30),) * 2)
    clock, times = get_cpu_time if options.cpu_time else time.perf_counter, []
    with plain_layers() if run.is_baseline else nullcontext():
        workload = prepare_workload(run)
        for _ in range(options.repeats):
            start = clock()
            workload()
            times.append(clock() - start)
    if is_on_gpu and run.path != "command":
        return min(times), torch.cuda.max_memory_allocated(options.device) / 2**30
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if run.path == "command" else resource.RUSAGE_SELF)
    return min(times), usage.ru_maxrss / 2**20


def run_in_new_process(function: Callable, *arguments: Any) -> Any:
    """Isolate each memory peak. This process has only imported modules, so forking it is safe."""
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def format_row(name: str, run: Run) -> str:
    row = [name, run.path, f"{run.seconds:g}", run.batch_size]
    try:
        elapsed, peak = run_in_new_process(measure_run, run)
    except (hf_tse.InputError, MemoryError, RuntimeError, subprocess.CalledProcessError) as error:
        return COLUMNS.format(*row, *[""] * 6).rstrip() + f"  not run: {error!r}"
    baseline = [""] * 3
    if run.path != "command" and run.options.baseline:
        with suppress(MemoryError, RuntimeError):
            baseline_time, baseline_peak = run_in_new_process(measure_run, replace(run, is_baseline=True))
            baseline = [f"{baseline_time:.3f}", f"{baseline_peak:.2f}", f"{baseline_time / elapsed:.2f}x"]
    return COLUMNS.format(
        *row, f"{elapsed:.3f}", f"{elapsed / run.seconds / run.batch_size:.4f}", f"{peak:.2f}", *baseline
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--separators", nargs="+", default=[], choices=list(hf_tse.SEPARATORS))
    add("--features", nargs="+", default=[], choices=list(FEATURES), help="with --separators, every pair")
    add("--bundled", action="store_true", help="the bundled models")
    add("--paths", nargs="+", default=PATHS, choices=PATHS)
    add("--seconds", nargs="+", type=float, default=[1, 10, 600])
    add("--batch-sizes", nargs="+", type=int, default=[1, 4, 16])
    add("--repeats", type=int, default=3, help="runs, of which the fastest counts")
    add("--quick", action="store_true", help="by default the pipeline alone, at 1 s and a batch of one, twice")
    add("--precision", default="float32", choices=PRECISIONS, help="of the pipeline, the command and streams")
    add("--device", default="cpu")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--cpu-time", action="store_true", help="instead of the wall clock, for a busy machine")
    add("--checkpointing", action="store_true", help="train with gradient checkpointing")
    add("--no-baseline", dest="baseline", action="store_false")
    add("--memory-gb", type=float, default=8, help="work that needs more is reported as not run (default: 8)")
    if parser.parse_args().quick:
        parser.set_defaults(paths=["pipeline"], seconds=[1], batch_sizes=[1], repeats=2)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    transformers.logging.disable_progress_bar()
    print(COLUMNS.format(*HEADER))
    for name, causal in product(list_models(options), (False, True)):
        if not (paths := [path for path in options.paths if (path == "stream") == causal]):
            continue
        with TemporaryDirectory() as directory:
            try:
                run_in_new_process(save_model, name, causal, directory)
            except hf_tse.InputError as error:
                print(f"{name:34} not run: {error}", flush=True)
                continue
            for path, seconds, batch_size in product(paths, options.seconds, options.batch_sizes):
                if batch_size == 1 or path not in ("command", "stream"):
                    print(format_row(name, Run(directory, path, seconds, batch_size, options)), flush=True)


if __name__ == "__main__":
    main()
