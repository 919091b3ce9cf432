"""Test signals and encoded files."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile

from tests.tiny.voices import RATE


def make_tones(seconds=0.5, rate=RATE, channels=1):
    """Return (channels, samples) chirps with a different pitch in each channel."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = 220 + 37 * np.arange(channels)[:, None]
    return (0.3 * np.sin(2 * np.pi * pitches * time * (1 + time / 9))).astype(np.float32)


def encode_with_soundfile(samples, rate=RATE, subtype="FLOAT", format="WAV"):
    soundfile.write(file := io.BytesIO(), samples.T, rate, subtype, format=format)
    return file.getvalue()


def encode_audio(path, samples, rate, codec, **options):
    """Write mono or stereo `samples` with FFmpeg."""
    layout = ["mono", "stereo"][len(samples) - 1]
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def encode_movie(tracks, container="matroska", codec="flac", default_track=None):
    """Return a video with mono audio `tracks`, and 50 frames whose gray level is 4 * (index + 1)."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream("libx264", 25, {"preset": "ultrafast", "qp": "4"}, width=16, height=16)
        streams = [output.add_stream(codec, RATE, layout="mono") for _ in tracks]
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default.value
        for index in range(50):
            output.mux(video.encode(av.VideoFrame.from_ndarray(np.full((16, 16), 4 * index + 4, np.uint8), "gray")))
        output.mux(video.encode())
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), 0
            output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def copy_streams(content, container, retime):
    """Remux like `ffmpeg -c copy`. `retime` maps an audio packet's time to a new one, or to None to drop it."""
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", container) as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if not packet.size:
                continue
            if packet.stream.type == "audio":
                if (time := retime(packet.pts * packet.time_base)) is None:
                    continue
                packet.pts = packet.dts = round(time / packet.time_base)
            packet.stream = streams[packet.stream.index]
            output.mux(packet)
    return file.getvalue()
