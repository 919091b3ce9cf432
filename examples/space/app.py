"""The page of `hf-tse demo`, as a Hub Space."""

import os

from transformers import pipeline

from hf_tse.demo import serve

# The Space's variable MODEL overrides the default model. The Hub sets GRADIO_SERVER_NAME.
extract = pipeline("target-speaker-extraction", model=os.environ.get("MODEL"), trust_remote_code=False)
serve(extract, host=os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1"), max_upload_mb=25, max_minutes=5)
