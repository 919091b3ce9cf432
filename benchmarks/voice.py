"""Score a model with enrollments under realistic conditions, on speakers outside its training data."""

import argparse

import numpy as np
from transformers import pipeline

import hf_tse
from hf_tse.data.samples import as_samples
from hf_tse.evaluation.metrics import compute_si_sdr_improvement

CONDITIONS = {
    "two speakers": {},
    "three speakers": {"talkers": 3},
    "noise at 5 to 15 dB": {"noise_probability": 1, "snr_db": (5, 15), "enrollment_noise_probability": 0},
    "reverberant, dry enrollment": {"reverb_probability": 1},
    "telephone bandwidth": {"telephone_probability": 1},
}


def compute_ratio_db(signal, reference):
    return 10 * np.log10(np.square(signal).sum() / np.square(reference).sum() + 1e-8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", help="single-speaker data")
    parser.add_argument("--noise", required=True, help="a directory of noise clips")
    parser.add_argument("--model", default=hf_tse.bundled())
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    extract, speech = (
        pipeline("target-speaker-extraction", model=options.model, assign=False),
        hf_tse.load_data(options.speech),
    )

    def iter_results(**overrides):
        settings = hf_tse.DataSettings(4, 8, options.samples, noise_data=options.noise, **overrides)
        samples = as_samples(speech, settings)
        for sample in map(samples.__getitem__, range(len(samples))):
            cues = {name: sample[name] for name in ("enrollment", "sampling_rate")}
            yield extract(sample["mixture"], **cues)["audio"], sample["target"], sample["mixture"]

    for name, overrides in CONDITIONS.items():
        scores = [compute_si_sdr_improvement(*result) for result in iter_results(**overrides)]
        print(f"{name}: mean SI-SDRi {np.mean(scores):.1f} dB")
    snrs = [-compute_ratio_db(estimate - target, target) for estimate, target, _ in iter_results(alone_probability=1)]
    print(f"target only: median SNR {np.median(snrs):.1f} dB")
    results = iter_results(solo_probability=1)
    attenuations = [-compute_ratio_db(estimate, mixture) for estimate, target, mixture in results if not target.any()]
    print(f"non-target speaker only: median attenuation {np.median(attenuations):.1f} dB")


if __name__ == "__main__":
    main()
