"""The data collator: from samples to a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..processing_tse import Sample, TSEProcessor
from ..utils.rows import add_row_context, is_empty


@dataclass
class TSECollator:
    """Prepares the columns that the model can use, with the code that inference runs."""

    processor: TSEProcessor

    def __call__(self, rows: Sequence[Sample]) -> dict[str, Tensor]:
        prepared = []
        for row in rows:
            with add_row_context(row):
                prepared.append(self.processor.prepare_sample(self.select_columns(row)))
        return dict(self.processor.collate(prepared))

    def select_columns(self, row: Sample) -> Sample:
        """Return the non-empty values of `row` that the processor takes."""
        names = ("mixture", "target", "sampling_rate", *self.processor.cue_arguments)
        return {name: row[name] for name in names if not is_empty(row.get(name))}
