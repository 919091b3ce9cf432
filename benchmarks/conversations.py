"""Measure extraction and `find_speakers` on recordings with turn labels: DIRECTORY holds NAME.wav and NAME.rttm.

python benchmarks/conversations.py DIRECTORY --speaker-model funasr/campplus
python benchmarks/conversations.py DIRECTORY --speaker-model voice     # the bundled encoder
python benchmarks/conversations.py DIRECTORY --no-assign               # the separator alone

Each target is enrolled from up to 6 s of their longest turn without overlap, which is not scored. There is no collar.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

ENROLLMENT_SECONDS = (2.4, 6)
MIN_SCORED_SECONDS = 1
MIN_SPEAKER_SECONDS = 2
MAX_RATIO_DB = 100


def convert_to_masks(span_lists, length, rate):
    masks = np.zeros((len(span_lists), length), bool)
    for mask, spans in zip(masks, span_lists, strict=True):
        for start, end in spans:
            mask[round(start * rate) : round(end * rate)] = True
    return masks


def compute_ratio_db(signal, reference):
    energies = [np.square(values, dtype=np.float64).sum() + 1e-30 for values in (signal, reference)]
    return np.clip(10 * np.log10(energies[0] / energies[1]), -MAX_RATIO_DB, MAX_RATIO_DB)


def score_target(extract, path, samples, rate, masks, index, assign):
    """Return the others' level, and the target's level and SNR when alone; or None if there is too little speech."""
    is_alone, is_others = masks[index] & (masks.sum(0) == 1), masks.any(0) & ~masks[index]
    runs = np.flatnonzero(np.diff(is_alone, prepend=False, append=False)).reshape(-1, 2)
    start, end = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))
    end = min(end, start + ENROLLMENT_SECONDS[1] * rate)
    is_alone[start:end] = False
    if end - start < ENROLLMENT_SECONDS[0] * rate or min(is_alone.sum(), is_others.sum()) < MIN_SCORED_SECONDS * rate:
        return None
    output = extract(path, enrollment_span=(start / rate, end / rate), assign=assign)["audio"]
    return (
        compute_ratio_db(output[is_others], samples[is_others]),
        compute_ratio_db(output[is_alone], samples[is_alone]),
        compute_ratio_db(samples[is_alone], (output - samples)[is_alone]),
    )


def compute_confusion(speakers, masks, rate):
    """Return the seconds of single-speaker speech given to the wrong person, and to anyone, under the best mapping."""
    found = convert_to_masks([speaker.spans for speaker in speakers], masks.shape[1], rate)
    is_single = masks.sum(0) == 1
    seconds = np.array([(found & mask & is_single).sum(1) for mask in masks]) / rate
    return seconds.sum() - seconds[linear_sum_assignment(seconds, maximize=True)].sum(), seconds.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="voice", help="a bundled model or a directory")
    parser.add_argument("--speaker-model", help="a Hub id, a directory or a bundled model")
    parser.add_argument("--no-assign", action="store_true", help="score the separator alone")
    options = parser.parse_args()

    from transformers import pipeline

    import hf_tse
    from hf_tse.inference.diarization import diarize
    from hf_tse.media.audio import load_audio
    from hf_tse.media.rttm import read_rttm

    model = options.model if Path(options.model).exists() else hf_tse.bundled(options.model)
    extract = pipeline("target-speaker-extraction", model=model, speaker_model=options.speaker_model)
    speaker_model, scores, confusions, analysis_seconds, audio_seconds = extract.speaker_model, [], [], 0.0, 0.0
    for rttm_path in sorted(options.directory.glob("*.rttm")):
        path, spans_by_name = rttm_path.with_suffix(".wav"), read_rttm(rttm_path)
        audio = load_audio(path).to_mono()
        samples, rate = audio.samples[0], audio.sampling_rate
        masks = convert_to_masks(spans_by_name.values(), len(samples), rate)
        for index, name in enumerate(spans_by_name):
            if score := score_target(extract, path, samples, rate, masks, index, not options.no_assign):
                scores.append(score)
                print(f"{path.stem} {name}: others {score[0]:.1f}, level {score[1]:.2f}, SNR {score[2]:.1f} dB")
        speaker_count = ((masks & (masks.sum(0) == 1)).sum(1) >= MIN_SPEAKER_SECONDS * rate).sum()
        if speaker_count == 2 and not options.no_assign:
            results = [extract.find_speakers(path, num_speakers=count) for count in (None, 2)]
            confusions.append([compute_confusion(speakers, masks, rate) for speakers in results])
            percentages = ", ".join(f"{wrong / max(total, 1e-9):.1%}" for wrong, total in confusions[-1])
            print(f"{path.stem}: {len(results[0])} speakers found, wrong with estimated and given count {percentages}")
            start = time.process_time()
            diarize(audio, speaker_model)
            analysis_seconds += time.process_time() - start
            audio_seconds += audio.seconds
    if not scores:
        parser.error(f"{options.directory} has no recording with a speaker who talks alone for long enough")

    others, level, snr = np.median(scores, 0)
    print(f"\n| {len(scores)} targets, {options.model} with {speaker_model.name} | Measured |\n|---|---|")
    print(f"| Other people's level, median | {others:.1f} dB |")
    print(f"| Target's level when alone, median | {level:.2f} dB |")
    print(f"| Target's SNR when alone, median | {snr:.1f} dB |")
    if confusions:
        for label, (wrong, total) in zip(("estimated", "given"), np.sum(confusions, 0), strict=True):
            row = f"Speech given to the wrong person, {len(confusions)} recordings of two people, count {label}"
            print(f"| {row} | {wrong / max(total, 1e-9):.1%} |")
        print(f"| CPU seconds of diarization per second of audio | {analysis_seconds / audio_seconds:.3f} |")


if __name__ == "__main__":
    main()
