"""The layout and the event handlers of the page."""

import logging
from functools import partial
from typing import Any

import gradio as gr

from ..errors import InputError
from .backend import DemoBackend, write_example
from .cue_fields import BY_CLIP, PRIVATE_EVENT, CueFields, create_audio_input, replace_argument_names

logger = logging.getLogger(__name__)

# System fonts need no download.
STYLE: dict[str, Any] = {
    "theme": gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"]).set(
        block_info_text_color="*neutral_500"
    ),
    "css": """
        .gradio-container { width: 100%; max-width: 1280px !important; margin: auto }
        #error_box textarea { background: #fef2f2; color: #991b1b; border: 1px solid #f87171; resize: none }
    """,
}

_TITLE = "Extract one voice"
_FORMATS = ("flac", "wav", "mp3", "m4a")
_EXAMPLES = {"a": "Example: her voice", "b": "Example: his voice"}
_RETENTION_SECONDS, _CLEANUP_INTERVAL_SECONDS = 6 * 3600, 600
_MAX_QUEUE_SIZE = 32


def build_page(backend: DemoBackend, max_upload_mb: float) -> gr.Blocks:
    processor, config = backend.extract.processor, backend.extract.model.config
    with gr.Blocks(
        title=_TITLE, analytics_enabled=False, delete_cache=(_CLEANUP_INTERVAL_SECONDS, _RETENTION_SECONDS)
    ) as page:
        gr.Markdown(
            f"# {_TITLE}\nGive a recording in which several people talk, and say whom you want to hear. "
            f"The limits for a file are {max_upload_mb:g} MB and {backend.max_minutes:g} min."
        )
        speakers = _EXAMPLES if {"speaker", "spatial"} & config.cues.keys() else {}
        with gr.Row(visible=bool(speakers)):
            examples = {
                speaker: gr.Button(name, size="md", scale=0, min_width=200) for speaker, name in speakers.items()
            }
        with gr.Row():
            with gr.Column(min_width=340):
                gr.Markdown("### 1. The recording")
                mixture = create_audio_input("Recording", "mixture")
                if "spatial" in config.cues:
                    gr.Markdown(
                        f"A direction needs {config.cues['spatial'].num_microphones} channels, "
                        "one for each microphone of the model's array."
                    )
                if "video" in processor.cue_arguments:
                    gr.Markdown("Without one, the audio of the video is used.")
            with gr.Column(min_width=340):
                gr.Markdown("### 2. Whom to extract" + ": any of these" * (len(config.cues) > 1))
                cues = CueFields(processor, mixture)
        with gr.Row(equal_height=True):
            extract_button = gr.Button("Extract", variant="primary", scale=4)
            choices = [(f"as {name.upper()}", name) for name in _FORMATS]
            format = gr.Dropdown(choices, label="Format", container=False, filterable=False, scale=0, min_width=130)
        # Gradio's error toast would fade, and would render a file name as HTML.
        error_box = gr.Textbox(label="Problem", container=False, interactive=False, visible=False, elem_id="error_box")
        with gr.Column(visible=False) as result:
            voice = gr.Audio(label="Extracted voice", interactive=False, buttons=[], elem_id="voice")
            download = gr.DownloadButton("Download the voice")
            plot = gr.Image(show_label=False, interactive=False, buttons=["download"], elem_id="plot")

        def clear_result() -> dict[Any, Any]:
            return {error_box: gr.update(visible=False), result: gr.update(visible=False), voice: None}

        def run_extraction(values: dict[Any, Any]) -> dict[Any, Any]:
            try:
                audio_path, plot_path = backend.run_extraction(
                    values[mixture], cues.get_arguments(values), values[format]
                )
            except Exception as error:
                return {error_box: gr.update(value=_format_error(error, backend), visible=True)}
            return {result: gr.update(visible=True), voice: audio_path, download: audio_path, plot: plot_path}

        def show_busy() -> dict[Any, Any]:
            return clear_result() | {extract_button: gr.update(value="Extracting…", interactive=False)}

        def bind_extraction(event: Any) -> None:
            """Disable the button, extract, and enable it again. Extractions run one at a time."""
            event(show_busy, None, list(show_busy()), **PRIVATE_EVENT).then(
                run_extraction,
                {mixture, format, *cues.fields.values()},
                [error_box, result, voice, download, plot],
                concurrency_id="model",
                **PRIVATE_EVENT,
            ).then(lambda: gr.update(value="Extract", interactive=True), None, extract_button, **PRIVATE_EVENT)

        def load_example(speaker: str) -> dict[Any, Any]:
            values = write_example(config, speaker, backend.create_request_directory()) | {"enrollment_mode": BY_CLIP}
            return {field: values.get(name) for name, field in (cues.fields | {"mixture": mixture}).items()}

        def clear_recording_state() -> dict[Any, Any]:
            """Clear the spans and the result, which refer to the previous recording."""
            return clear_result() | {field: None for name, field in cues.fields.items() if name.endswith("_span")}

        bind_extraction(extract_button.click)
        for speaker, button in examples.items():
            loaded = button.click(
                partial(load_example, speaker), None, [mixture, *cues.fields.values()], **PRIVATE_EVENT
            )
            bind_extraction(loaded.success)
        gr.on(
            [mixture.upload, mixture.clear, mixture.stop_recording],
            clear_recording_state,
            None,
            list(clear_recording_state()),
            **PRIVATE_EVENT,
        )
    return page.queue(max_size=_MAX_QUEUE_SIZE, api_open=False)


def _format_error(error: Exception, backend: DemoBackend) -> str:
    if isinstance(error, InputError | ModuleNotFoundError):
        return replace_argument_names(backend.remove_directories(str(error)))
    logger.error("The extraction failed.", exc_info=error)
    return f"The extraction failed ({type(error).__name__}). The server's log has the details."
