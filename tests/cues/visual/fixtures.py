"""Synthetic faces that the detector accepts, and videos of any timing."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

HEIGHT = 96
BACKGROUND = 110
MOUTH = 10
_TIME_BASE = Fraction(1, 1000)


def draw_scene(faces=(), width=128):
    """Draw a grayscale image. Each face is (x, person 0 or 1, mouth opening from 0 to 1)."""
    image = Image.new("L", (width, HEIGHT), BACKGROUND)
    draw = ImageDraw.Draw(image)
    for x, person, opening in faces:

        def draw_oval(right, y, half_width, half_height, gray, x=x):
            draw.ellipse((x + right - half_width, y - half_height, x + right + half_width, y + half_height), gray)

        draw_oval(0, 46, 31, 41, (40, 250)[person])
        draw_oval(0, 48, 25, 34, (210, 130)[person])
        for side in (-11, 11):
            draw_oval(side, 33, 7, 1, 60)
            draw_oval(side, 39, 5, 2, 40)
        draw_oval(0, 54, 5, 1, 90)
        draw_oval(0, 65, 9, 1 + round(4 * opening), MOUTH)
    return np.asarray(image.filter(ImageFilter.GaussianBlur(1)))


def encode_video(images, times=None, audio_start=None, container="mp4", adjust=None, **options):
    """Return a video whose images are shown at `times`, by default 25 a second, with silence from `audio_start` on."""
    times = np.arange(len(images)) / 25 if times is None else times
    file = io.BytesIO()
    with av.open(file, "w", container, options=options) as output:
        video = output.add_stream("libx264", 25, {"preset": "ultrafast", "qp": "4", "g": "10"}, time_base=_TIME_BASE)
        video.codec_context.height, video.codec_context.width = images[0].shape
        if adjust:
            adjust(video)
        if audio_start is not None:
            codec = "pcm_s16le" if container == "matroska" else "aac"
            audio = output.add_stream(codec, 16000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            silence.sample_rate, silence.time_base, silence.pts = 16000, Fraction(1, 16000), round(audio_start * 16000)
            output.mux(audio.encode(silence) + audio.encode())
        for image, time in zip(images, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "gray")
            frame.time_base, frame.pts = _TIME_BASE, round(time / _TIME_BASE)
            output.mux(video.encode(frame))
        output.mux(video.encode())
    return file.getvalue()
