"""Evaluation of a pipeline on a dataset, in one or several processes."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from ..data.collator import TSECollator
from ..data.cue_selection import CueSelector
from ..data.samples import as_samples
from ..data.settings import DataSettings
from ..errors import InputError, check_names
from ..inference.enrollment import load_encoded_enrollment
from ..media.audio import Audio, load_audio
from ..pipeline import TSEPipeline
from ..utils.rows import add_row_context, is_empty
from .distributed import gather_objects, gather_results, shard_samples
from .metrics import compute_scores, get_score_names, require_metrics
from .recognition import WordErrorScorer
from .report import ReportData, open_results_writer, prepare_output, write_report
from .summary import Summary

_METADATA_COLUMNS = ("sample", "mixture_id", "speaker_id", "cues", "seconds")


def evaluate(
    extract: TSEPipeline,
    data: Any,
    metrics: Collection[str] = (),
    cues: Collection[str] | None = None,
    cue_subsets: bool = False,
    results: str | os.PathLike | None = None,
    overwrite: bool = False,
    max_samples: int | None = None,
    data_settings: DataSettings | None = None,
    report: str | os.PathLike | None = None,
    title: str = "",
    asr_model: Any = None,
    asr_language: str | None = None,
    assign: bool = False,
) -> dict[str, Any]:
    """Score the output of `extract`, one sample at a time. In a process group, each process scores a shard.

    Args:
        data: Mix-target rows, or single-speaker rows, which are mixed deterministically.
        metrics: Any of `sdr`, `stoi`, `pesq` and `wer`, in addition to the metrics that need no extra.
        cues: The only cues to use.
        cue_subsets: Also score each sample with every subset of its cues.
        results: A CSV file for each sample's scores.
        overwrite: Replace `results` and `report` if they exist.
        max_samples: Score only this many samples from the start.
        data_settings: Its `for_validation()` defines how rows become samples.
        report: An HTML file for the score distribution and the worst cases' audio, under the heading `title`.
        asr_model: For `wer`, the Hub id, directory or pipeline of a speech recognition model.
        asr_language: The language that a Whisper model transcribes. By default it is detected.
        assign: Include the pipeline's assignment stage. By default the model is scored as it was trained.

    Returns:
        `samples`, each score's mean, 95% `intervals`, and the same `by_cues` if several sets of cues occur.
    """
    metrics = list(dict.fromkeys(metrics))
    require_metrics(metrics)
    if "wer" not in metrics and (asr_model is not None or asr_language is not None):
        raise InputError("`asr_model` and `asr_language` only apply to the metric `wer`. Add it to `metrics`.")
    if max_samples is not None and max_samples < 1:
        raise InputError(f"`max_samples` must be positive, got {max_samples}.")
    results_path = prepare_output(results, (".csv",), overwrite)
    report_path = prepare_output(report, (".html", ".htm"), overwrite)
    processor = extract.processor
    settings = (data_settings or DataSettings()).for_model(processor.preparers).for_validation()
    report_data = None if report is None else ReportData()
    word_scorer = WordErrorScorer(asr_model, asr_language, extract.device) if "wer" in metrics else None
    model_cues = CueSelector(processor.cue_arguments, settings)
    scorer = _Scorer(extract, metrics, word_scorer, model_cues, cues, cue_subsets, report_data, assign)
    open_samples = partial(
        as_samples, settings=settings, sampling_rate=processor.sampling_rate, cues=processor.cue_arguments
    )
    total, local_samples = shard_samples(data, open_samples, max_samples)
    names = get_score_names(metrics)
    overall, by_cues = Summary(), defaultdict[str, Summary](Summary)
    columns = [*_METADATA_COLUMNS, *names, *(["word_count", "wer_reference"] if word_scorer else [])]
    writer = results_path and open_results_writer(results_path, columns, overwrite)
    reference_counts = Counter[str]()
    with writer or nullcontext() as write_row:
        for result in gather_results((scorer.score_sample(*pair) for pair in local_samples), total):
            by_cues[result.metadata["cues"]].add_scores(result.scores, result.metadata["mixture_id"])
            if result.uses_all_cues:
                overall.add_scores(result.scores, result.metadata["mixture_id"])
                reference_counts.update(filter(None, [result.metadata.get("wer_reference")]))
            if write_row is not None:
                write_row(result.metadata | result.scores)
        if not by_cues:
            raise InputError("The data has no samples.")
    summary = overall.to_dict(names)
    if word_scorer:
        summary["wer_references"] = dict(reference_counts)
    if assign:
        summary["speaker_model"] = extract.speaker_model.name
    if len(by_cues) > 1:
        summary["by_cues"] = {name: by_cues[name].to_dict(names) for name in sorted(by_cues)}
    if report is not None:
        report_data = ReportData.from_shards(gather_objects(report_data))
        if report_path is not None:
            write_report(report_path, title, summary, report_data, overwrite)
    return summary


@dataclass
class _Result:
    """A sample's scores with one set of cues."""

    metadata: dict[str, Any]
    scores: dict[str, float]
    uses_all_cues: bool


@dataclass
class _Scorer:
    extract: TSEPipeline
    metrics: Sequence[str]
    word_scorer: WordErrorScorer | None
    model_cues: CueSelector
    selected_cues: Collection[str] | None
    scores_subsets: bool
    report_data: ReportData | None
    assign: bool

    def __post_init__(self) -> None:
        check_names(self.selected_cues or (), self.model_cues.columns, "cue of this model")
        self._allowed_cues = [cue for cue in self.model_cues.columns if cue in (self.selected_cues or [cue])]
        self._collator = TSECollator(self.extract.processor)

    def score_sample(self, index: int, row: Mapping[str, Any]) -> list[_Result]:
        """Return the result with all of the sample's cues, followed by those of any subsets."""
        with add_row_context(row, index):
            sample, columns = self._collator.select_columns(row), self.model_cues.columns
            present = [cue for cue in self._allowed_cues if any(name in sample for name in columns[cue])]
            if not present:
                raise InputError(f"It has none of the cues to score with: {', '.join(self._allowed_cues)}.")
            mixture, target = self._load_references(sample)
            metadata = {"sample": index, "seconds": mixture.seconds, "speaker_id": row.get("speaker_id")}
            metadata["mixture_id"] = str(index if row.get("mixture_id") is None else row["mixture_id"])
            sizes = range(len(present), 0, -1) if self.scores_subsets else [len(present)]
            results, rate = [], mixture.sampling_rate
            for cues in (cues for size in sizes for cues in combinations(present, size)):
                excluded = {"target", *(name for cue in columns if cue not in cues for name in columns[cue])}
                inputs = {name: value for name, value in sample.items() if name not in excluded}
                if not np.isfinite(estimate := self.extract(inputs, assign=self.assign)["audio"]).all():
                    raise InputError("The model's output for it is not finite.")
                scores = compute_scores(estimate, target.samples[0], mixture.samples[0], rate, self.metrics)
                result = _Result(metadata | {"cues": "+".join(cues)}, scores, len(cues) == len(present))
                output = Audio(estimate[None], rate)
                if self.word_scorer is not None and "suppression" not in scores:
                    text = None if is_empty(row.get("text")) else str(row["text"])
                    if word_scores := self.word_scorer.compute_scores(output, target, mixture, text):
                        scores |= word_scores
                        result.metadata["wer_reference"] = "text" if text else "target"
                results.append(result)
                if result.uses_all_cues and self.report_data is not None:
                    signals = {"mixture": mixture, "output": output, "target": target}
                    case_metadata = result.metadata | {"keywords": inputs.get("keywords")}
                    self.report_data.add_sample(case_metadata, scores, partial(self._add_enrollment, signals, inputs))
            return results

    def _load_references(self, sample: Mapping[str, Any]) -> tuple[Audio, Audio]:
        """Return the mono mixture and target: a microphone array's first channel, or else the downmix."""
        mixture, target = (
            load_audio(sample.get(role), role, sample.get("sampling_rate")) for role in ("mixture", "target")
        )
        if self.model_cues.is_array(mixture.channels):
            mixture, target = mixture.select_channel(0), target.select_channel(0)
        mixture, target = mixture.to_mono(), target.to_mono(mixture).resample(mixture.sampling_rate)
        if target.length != mixture.length:
            raise InputError(f"The target lasts {target.seconds:.4f} s, but the mixture {mixture.seconds:.4f} s.")
        return mixture, target

    def _add_enrollment(self, signals: dict[str, Audio], inputs: Mapping[str, Any]) -> dict[str, Audio]:
        """Return `signals` with any enrollment as the model receives it, its clips and spans concatenated."""
        processor = self.extract.processor
        for preparer in processor.preparers:
            is_audio = "enrollment" in preparer.arguments and load_encoded_enrollment(inputs.get("enrollment")) is None
            if is_audio and (values := preparer(inputs, signals["mixture"]).get("enrollment_values")) is not None:
                return signals | {"enrollment": Audio(values[None], processor.sampling_rate)}
        return signals
