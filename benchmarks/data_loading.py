"""Measure the throughput of one data loader worker, and whether its memory grows with the corpus.

    python benchmarks/data_loading.py LibriSpeech/dev-clean --noise NOISE_DIRECTORY

The source is single-speaker data, such as one directory of FLAC files per speaker. Times are CPU time on one core.
"""

import argparse
import multiprocessing
import time
import warnings
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch

from hf_tse import TSEConfig, TSEProcessor
from hf_tse.data.collator import TSECollator
from hf_tse.data.loading import load_data
from hf_tse.data.samples import as_samples
from hf_tse.data.settings import DataSettings

BATCH_SIZE = 8


def measure_throughput(data, features: list[str], settings: DataSettings, batches: int) -> float:
    """Return the seconds of collated samples per CPU second. Each mixture gives two samples."""
    processor = TSEProcessor.from_config(TSEConfig.compose("bsrnn", features))
    samples = as_samples(data, settings, processor.sampling_rate, cues=processor.cue_arguments)
    loader = iter(torch.utils.data.DataLoader(samples, BATCH_SIZE, collate_fn=TSECollator(processor)))
    next(loader)
    start = time.process_time()
    length = sum(int(batch["input_lengths"].sum()) for batch in islice(loader, batches))
    return length / processor.sampling_rate / (time.process_time() - start)


def print_memory(manifest: Path, row_count: int, sample_count: int) -> None:
    before = psutil.Process().memory_info().rss
    samples, readings = as_samples(load_data(manifest), DataSettings(samples_per_epoch=4 * sample_count)), []
    for index, _ in enumerate(samples, 1):
        if index in (sample_count, 4 * sample_count):
            readings.append(f"{(psutil.Process().memory_info().rss - before) / 2**20:.0f} MB after {index} samples")
    print(f"memory, {row_count} rows: {', '.join(readings)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--noise", help="a directory of recordings, added to every reverberant mixture")
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--rows", type=int, nargs="*", default=[2500, 25000, 100000], help="corpus sizes")
    parser.add_argument("--memory-samples", type=int, default=250, help="samples before the first memory reading")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    data = load_data(options.source)
    noise = {"noise_data": options.noise, "noise_probability": 1, "enrollment_noise_probability": 0}
    for name, features, overrides in (
        ("one channel", ["speaker_embedding"], {}),
        ("one channel, speed perturbation", ["speaker_embedding"], {"speeds": [0.9, 1, 1.1]}),
        ("four channels, reverberant", ["ipd", "cdf"], {}),
        ("four channels, reverberant, noise and enrollment", ["speaker_embedding", "ipd", "cdf"], noise),
    ):
        settings = DataSettings(samples_per_epoch=BATCH_SIZE * (options.batches + 1), **overrides)
        rate = measure_throughput(data, features, settings, options.batches)
        print(f"{name}: {rate:.0f} s of samples per second ({rate / 2:.0f} s of distinct mixtures)")

    # A larger corpus lists the same files under more speakers.
    files = [(row["audio"]["path"], row["speaker_id"]) for row in data]
    with TemporaryDirectory() as directory:
        for row_count in options.rows:
            manifest = Path(directory, "metadata.csv")
            with manifest.open("w") as file:
                print("file_name,speaker_id", file=file)
                for copy, index in (divmod(row, len(files)) for row in range(row_count)):
                    print(f'"{files[index][0]}",{files[index][1]}-{copy}', file=file)
            process = multiprocessing.get_context("fork").Process(
                target=print_memory, args=(manifest, row_count, options.memory_samples)
            )
            process.start()
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main()
