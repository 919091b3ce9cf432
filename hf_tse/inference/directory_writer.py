"""Writes a file for each recording and target, and skips the outputs that identical work produced."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..errors import InputError, check_names
from ..media.writing import FORMATS
from ..processing_tse import Sample, TSEProcessor
from ..utils.files import InputFiles, as_path
from ..utils.progress import create_progress_bar
from .batch_runner import Job, create_jobs
from .inputs import InputRow, count_rows, iter_rows, list_inputs
from .options import Options
from .output_paths import OutputDirectory
from .provenance import check_same_work
from .results import Report


class DirectoryWriter:
    """The implementation of `TSEPipeline.to_folder`. The constructor validates the arguments.

    Args:
        call_cues: The cues that apply to every sample.
    """

    def __init__(
        self,
        directory: str | os.PathLike,
        format: str,
        overwrite: bool,
        processor: TSEProcessor,
        call_cues: Sample,
        options: Options,
    ) -> None:
        self._directory, self._format = as_path(directory), format.lower().removeprefix(".")
        self._overwrite, self._processor, self._call_cues, self._options = overwrite, processor, call_cues, options
        check_names([self._format], FORMATS, "format")
        if self._directory.exists() and not self._directory.is_dir():
            raise InputError(f"Cannot write into {str(self._directory)!r}: it is not a directory.")
        self._input_files, self._report = InputFiles(call_cues, options.rttm), Report()

    def list_inputs(self, inputs: Any, has_targets: bool) -> Any:
        """Return the rows of `inputs` if it is a path, and otherwise `inputs` itself."""
        if not isinstance(inputs, str | os.PathLike):
            return inputs
        if as_path(inputs).is_dir() and not has_targets:
            self._processor.check_cue_names(self._call_cues)
        rows, errors = list_inputs(inputs, self._directory, self._input_files, self._processor)
        for error in errors:
            self._report.add_failure(error)
        return rows

    def write(
        self,
        inputs: Any,
        target_cues: Mapping[Any, Sample],
        hash_job: Callable[[Job, InputRow], str],
        run_jobs: Callable[[Iterable[Job]], Iterator[Job]],
    ) -> Report:
        processor, report, row_count = self._processor, self._report, count_rows(inputs)
        self._input_files.add(target_cues)
        all_rows = None if row_count is None else iter_rows(inputs, processor)
        outputs = OutputDirectory(self._directory, self._format, self._overwrite, self._input_files, all_rows)

        def iter_jobs() -> Iterator[Job]:
            for index, row in enumerate(iter_rows(inputs, processor)):
                jobs = create_jobs(row, index, self._call_cues, target_cues, processor)
                for target, job in zip(target_cues, jobs, strict=True):
                    with job.capture_errors():
                        path = job.output_path = outputs.assign_path(row, index, target)
                        processor.check_cue_names(job.sample)
                        job.overwrite, job.comment = self._overwrite, hash_job(job, row)
                        if path.is_file() and not self._overwrite:
                            check_same_work(path, job.comment)
                            report.skipped.append(path)
                            bar.update()
                            continue
                        path.parent.mkdir(parents=True, exist_ok=True)
                    yield job

        total = row_count and row_count * len(target_cues)
        with create_progress_bar(self._options.progress, desc="Files", total=total) as bar:
            for job in run_jobs(iter_jobs()):
                if job.error is None:
                    report.written.append(job.result)
                else:
                    report.add_failure(job.error_message)
                bar.update()
        return report
