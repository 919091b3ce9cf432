"""The script of each of two machines. One launch runs many commands, because startup dominates the time."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import torch

import hf_tse
import hf_tse.cli
from hf_tse.data.collator import TSECollator
from tests.training import runs


def main(workspace):
    batch_cues, faults = [], set()
    forward, collate = hf_tse.TSEForExtraction.forward, TSECollator.__call__

    def record_forward(self, **inputs):
        output = forward(self, **inputs)
        if self.training:
            batch_cues.append(sorted({"enrollment_values", "direction_values"} & set(inputs)))
            output.loss = output.loss * (torch.nan if "non_finite" in faults else 1)
        return output

    def collate_or_fail(self, samples):
        if "read_error" in faults and len(batch_cues) >= 2:
            raise hf_tse.InputError("Cannot read a file.")
        return collate(self, samples)

    hf_tse.TSEForExtraction.forward, TSECollator.__call__ = record_forward, collate_or_fail
    hf_tse.TSETrainingArguments(str(workspace))
    rank = torch.distributed.get_rank()
    # Simulates separate file systems.
    local = workspace / f"machine-{rank}"
    local.mkdir()
    report = {"world_size": torch.distributed.get_world_size(), "status": [], "cues": {}}

    def run_train(name, recipe, *options):
        batch_cues.clear()
        report["status"].append(runs.run_train(workspace / recipe, local / name, *options))
        report["cues"][name] = list(batch_cues)

    run_train("rows", "cues.yaml")
    run_train("stream", "cues.yaml", "--streaming", "--per_device_train_batch_size", 1, "--max_steps", 10)
    run_train("mixed", "mixed.yaml")
    run_train("mixed-stream", "mixed.yaml", "--streaming", "--model.losses", "{snr: 1}", "--max_steps", 4)
    run_train("shuffled", "shuffled.yaml")
    for name in ("mixed", "shuffled"):
        if rank == 0:
            (local / f"{name}-resumed").mkdir()
            shutil.copy(local / name / "_run.json", local / f"{name}-resumed")
            shutil.copytree(local / name / "checkpoint-3", local / f"{name}-resumed" / "checkpoint-3")
        run_train(f"{name}-resumed", f"{name}.yaml")
    run_train("mixed", "mixed.yaml", "--seed", 1)
    faults.update(["non_finite"] * rank)
    run_train("non-finite", "cues.yaml")
    faults.clear()
    faults.update(["read_error"] * rank)
    run_train("read-error", "cues.yaml", "--per_device_train_batch_size", 1, "--max_steps", 6)
    faults.clear()

    with (local / "scores.json").open("w") as file, contextlib.redirect_stdout(file):
        options = ["--model", workspace / "machine-0" / "rows", "--cue_subsets", "-o", local / "scores.csv"]
        report["status"].append(hf_tse.cli.main(["evaluate", *map(str, [workspace / "odd", *options])]))
    (local / "report.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
