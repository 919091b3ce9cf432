"""Traces a model's graphs, writes them as ONNX files and verifies them."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants_ir
from torch import Tensor, nn

from ..errors import InputError
from ..inference.chunking import get_streaming_error
from ..modeling_tse import TSEForExtraction
from .graphs import Tensors, encode_enrollment, extract_target
from .operators import ExportableOperators
from .stream import StreamStep
from .verification import ENROLL_FILE, EXTRACT_FILE, STREAM_FILE, generate_test_signal, verify_graphs

OPSET = 18
_TRACED_SECONDS = 0.8317

type DynamicAxes = Mapping[str, Mapping[int, str]]


@torch.no_grad()
def write_graphs(directory: Path, model: TSEForExtraction, chunk_size: int) -> dict[str, float]:
    """Write the model's files to `directory`, and return the result of `verify_graphs`."""
    config = model.config
    waveform = torch.from_numpy(generate_test_signal(_TRACED_SECONDS, config.sampling_rate, 0))
    shorter = waveform[:, : waveform.shape[1] // 2]
    encoded, encoded_shorter = (encode_enrollment(model, {"enrollment": clip}) for clip in (waveform, shorter))
    model.check_cues(model.encode_cues(enrollment_values=shorter), 1)
    axes = {
        name: {axis: f"{name}_steps" for axis, size in enumerate(tensor.shape) if size != other.shape[axis]}
        for (name, tensor), other in zip(encoded.items(), encoded_shorter.values(), strict=True)
    }
    metadata = {"sampling_rate": str(config.sampling_rate), "credits": "\n".join(config.all_credits)}

    with _report_failure("tracing its enrollment encoder"):
        function, enroll_axes = partial(encode_enrollment, model), axes | {"enrollment": {1: "enrollment_samples"}}
        write_graph(directory / ENROLL_FILE, model, function, {"enrollment": waveform}, enroll_axes, metadata)
    with _report_failure("tracing its separator"):
        function = partial(extract_target, model)
        extract_axes = axes | {"mixture": {1: "samples"}, "audio": {1: "samples"}}
        write_graph(directory / EXTRACT_FILE, model, function, {"mixture": waveform} | encoded, extract_axes, metadata)
    step = None
    if not get_streaming_error(config):
        with _report_failure("tracing its stream"):
            step = StreamStep(model, encoded, chunk_size)
            inputs = {"chunk": torch.zeros(1, step.chunk_size), "chunk_length": torch.tensor([step.chunk_size])}
            metadata["delay"] = str(step.delay)
            write_graph(directory / STREAM_FILE, model, step, inputs | encoded | step.initial_state, axes, metadata)
    with _report_failure("running it in onnxruntime"):
        return verify_graphs(directory, model, step)


def write_graph(
    path: Path,
    model: nn.Module,
    function: Callable[[Tensors], Tensors],
    example: Tensors,
    axes: DynamicAxes,
    metadata: Mapping[str, str],
) -> None:
    """Trace `function`, which uses the weights of `model`, on `example`. `axes` names each tensor's dynamic axes."""
    shapes = [dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in example]
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example.values()]
    with _suppress_warnings():
        module = _FunctionModule(model, function, list(example)).eval()
        program = torch.export.export(module, (inputs,), dynamic_shapes=(shapes,), strict=False)
        outputs = program.call_spec.out_spec.context
        # The optimizer's rewrites treat an epsilon below 1e-8 as zero, and silence would then give NaN.
        exported = torch.onnx.export(
            program, input_names=list(example), output_names=outputs, opset_version=OPSET, optimize=False, verbose=False
        )
        assert exported is not None
        _simplify_model(exported.model, axes)
    exported.model.metadata_props.update(metadata)
    onnx_ir.save(exported.model, path)


class _FunctionModule(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[[Tensors], Tensors], input_names: list[str]) -> None:
        super().__init__()
        self.model, self.function, self.input_names = model, function, input_names

    def forward(self, tensors: list[Tensor]) -> Tensors:
        with ExportableOperators():
            return self.function(dict(zip(self.input_names, tensors, strict=True)))


def _simplify_model(model: onnx_ir.Model, axes: DynamicAxes) -> None:
    fold_constants_ir(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateHashedInitializersPass()(model)
    passes.NameFixPass()(model)
    # The metadata contains stack traces with local paths.
    passes.ClearMetadataAndDocStringPass()(model)
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                # The runtime would rely on sizes that hold only for lengths like the traced one.
                value.shape = None
    for value in (*model.graph.inputs, *model.graph.outputs):
        assert value.shape is not None
        names = axes.get(value.name or "", {})
        value.shape = onnx_ir.Shape([names.get(axis, size) for axis, size in enumerate(value.shape)])


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, such as a missing torchvision."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _report_failure(stage: str) -> Iterator[None]:
    """Convert the exporter's and the runtime's many error types to an `InputError` with the root cause."""
    try:
        yield
    except InputError, OSError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise InputError(f"This model cannot be exported: {stage} failed: {reason}") from error
