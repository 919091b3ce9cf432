"""The input fields for the cues that the model accepts."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from ..errors import InputError
from ..media.spans import parse_spans
from ..plots import format_time
from ..processing_tse import TSEProcessor

BY_CLIP, BY_SPAN = "A clip of their voice", "Where they talk alone in the recording"
PRIVATE_EVENT: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}

_LABELS = {
    "enrollment": "Enrollment clip",
    "enrollment_span": "Enrollment span",
    "keywords": "Keywords",
    "keywords_span": "Where to look for the keywords",
    "azimuth": "Azimuth (°)",
    "elevation": "Elevation (°)",
    "direction": "Direction over time (CSV of seconds, azimuth, elevation)",
    "mic_positions": "Microphone positions (CSV of x, y, z in meters)",
    "video": "Video of their face",
    "face": "Which face",
    "lips": "Mouth crops (.npy)",
}
# Every other argument is an upload: a preparer could interpret text as the path of a file on the server.
_HINTS = {
    "keywords": "A few words that they say.",
    "keywords_span": "Such as 0:12-0:20. By default, everywhere.",
    "face": "If there are several: 0 is the leftmost.",
}
_ADVANCED_ARGUMENTS = ("direction", "lips")


class CueFields:
    """Adds the fields to the `gr.Blocks` that is being built.

    Attributes:
        fields: Keyed by the pipeline's argument names, plus `enrollment_mode`, `azimuth` and `elevation`.
    """

    def __init__(self, processor: TSEProcessor, player: gr.Audio) -> None:
        self.fields: dict[str, Any] = {}
        arguments = processor.cue_arguments
        self._auxiliary_arguments = set(arguments) - set(processor.target_arguments)
        if "enrollment_span" in arguments:
            self._add_enrollment(player)
        if "direction" in arguments:
            with gr.Row():
                hints = {"azimuth": "Counter-clockwise from +x.", "elevation": "By default, level."}
                for name, hint in hints.items():
                    self.fields[name] = gr.Textbox(label=_LABELS[name], info=hint, max_lines=1)
        remaining = [name for name in arguments if name not in self.fields]
        advanced = [name for name in remaining if name in (*_ADVANCED_ARGUMENTS, *self._auxiliary_arguments)]
        self.fields |= {name: _create_field(name) for name in remaining if name not in advanced}
        if advanced:
            with gr.Accordion("More about the cues", open=False):
                self.fields |= {name: _create_field(name) for name in advanced}

    def get_arguments(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the pipeline's cue arguments for the `values` of the fields."""
        cues = {name: values[field] for name, field in self.fields.items() if str(values[field] or "").strip()}
        cues.pop("enrollment" if cues.pop("enrollment_mode", None) == BY_SPAN else "enrollment_span", None)
        if cues.keys() & {"azimuth", "elevation"}:
            if "direction" in cues:
                raise InputError("Give either an azimuth or a file of directions, not both.")
            cues["direction"] = (
                _parse_degrees(cues.pop("azimuth", ""), "azimuth"),
                _parse_degrees(cues.pop("elevation", "0"), "elevation"),
            )
        if "keywords_span" in cues:
            cues["keywords_span"] = parse_spans(cues["keywords_span"], "`keywords_span`")
        if not cues.keys() - self._auxiliary_arguments:
            raise InputError("Nothing says whom to extract. Fill in step 2.")
        return cues

    def _add_enrollment(self, player: gr.Audio) -> None:
        enrollment_mode = gr.Radio([BY_CLIP, BY_SPAN], value=BY_CLIP, show_label=False, container=False)
        with gr.Column() as by_clip:
            clip = create_audio_input(f"{_LABELS['enrollment']}: 5 s or more works best", "enrollment")
        with gr.Column(visible=False) as by_span:
            span = gr.Textbox(
                label=_LABELS["enrollment_span"],
                info="Play the recording and mark 5 s or more, or type the times. You can give several spans.",
                placeholder="0:12-0:20, 1:05-1:10",
                max_lines=1,
            )
            with gr.Row():
                start, end = gr.Button("Mark the start", size="md"), gr.Button("Mark the end", size="md")
        enrollment_mode.change(
            lambda enrollment_mode: [gr.Column(visible=enrollment_mode == mode) for mode in (BY_CLIP, BY_SPAN)],
            enrollment_mode,
            [by_clip, by_span],
            **PRIVATE_EVENT,
        )
        start.click(mark_start, [player, span], span, **PRIVATE_EVENT)
        end.click(mark_end, [player, span], span, **PRIVATE_EVENT)
        self.fields |= {"enrollment_mode": enrollment_mode, "enrollment": clip, "enrollment_span": span}


def create_audio_input(label: str, name: str) -> gr.Audio:
    """The file is passed on unchanged: Gradio's decoding and trimming would alter its samples."""
    return gr.Audio(label=label, type="filepath", editable=False, buttons=[], elem_id=name)


def mark_start(player: gr.Audio, spans: str | None) -> str:
    """Start a span at the playback position. The annotation makes Gradio pass the player, not its file."""
    complete = [span for span in _split_spans(spans) if not span.endswith("-")]
    return ", ".join([*complete, f"{format_time(player.playback_position or 0)}-"])


def mark_end(player: gr.Audio, spans: str | None) -> str:
    """End the last span at the playback position."""
    *earlier, last = _split_spans(spans) or [format_time(0)]
    return ", ".join([*earlier, f"{last.partition('-')[0]}-{format_time(player.playback_position or 0)}"])


def replace_argument_names(message: str) -> str:
    """Replace the argument names in `message` with the labels of their fields."""
    for name, label in _LABELS.items():
        message = message.replace(f"`{name}`", f"“{label.partition(' (')[0]}”")
    return message


def _split_spans(spans: str | None) -> list[str]:
    return [span.strip() for span in (spans or "").split(",") if span.strip()]


def _create_field(name: str) -> Any:
    if name in _HINTS:
        return gr.Textbox(label=_LABELS[name], info=_HINTS[name], max_lines=1)
    return gr.File(label=_LABELS.get(name, name), height=180, elem_id=name)


def _parse_degrees(text: str, name: str) -> float:
    try:
        return float(text.strip().removesuffix("°").replace("−", "-"))
    except ValueError:
        raise InputError(f"The {name} must be a number of degrees, such as -30 or 12.5. Got {text!r}.") from None
