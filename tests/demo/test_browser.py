import shutil

import pytest
import soundfile

from hf_tse.demo import running
from hf_tse.demo.backend import EXAMPLE_DIRECTORY
from tests.tiny.voices import compute_snr_db

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_upload_extract_and_download(extract, free_port):
    mixture, enrollment, requested = EXAMPLE_DIRECTORY / "mixture.flac", EXAMPLE_DIRECTORY / "enrollment_b.flac", []
    with running(extract, port=free_port()) as address, playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS).new_page()
        page.set_default_timeout(120_000)
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address)
        for name, file in {"mixture": mixture, "enrollment": enrollment}.items():
            page.locator(f"#{name} input[type=file]").set_input_files(file)
            page.locator(f"#{name} #waveform").wait_for()
        page.get_by_role("button", name="Extract", exact=True).click()
        page.locator("#plot img").wait_for()
        with page.expect_download() as download:
            page.get_by_text("Download the voice").click()
        assert download.value.suggested_filename == "mixture-voice.flac"
        voice, _ = soundfile.read(download.value.path())
    assert compute_snr_db(voice, extract(mixture, enrollment=enrollment)["audio"]) > 60
    assert [url for url in requested if not url.startswith((address, "blob:", "data:"))] == []
