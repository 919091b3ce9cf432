"""Measure Whisper's word error rate on mixtures, on a model's estimates, and on the clean targets."""

import argparse

from torchmetrics.functional.text import word_error_rate
from transformers import pipeline

import hf_tse
from hf_tse.data.samples import as_samples

# Whisper can repeat itself without end, and one such sample would outweigh all others.
MAX_TOKENS_PER_SECOND = 6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="mix-target rows of under 30 s with `text`, as from `prepare librimix --mode max`")
    parser.add_argument("--model", default=hf_tse.bundled())
    parser.add_argument("--whisper", default="openai/whisper-tiny")
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    extract = pipeline("target-speaker-extraction", model=options.model, assign=False)
    recognize = pipeline("automatic-speech-recognition", model=options.whisper)
    normalize = recognize.tokenizer.normalize

    rows = hf_tse.load_data(options.data, "test")
    samples = as_samples(rows, hf_tse.DataSettings(fixed=True))
    references = [normalize(text) for text in rows["text"][: options.samples]]
    hypotheses = {"mixture": [], "extracted": [], "target": []}
    for sample in map(samples.__getitem__, range(len(references))):
        rate = sample["sampling_rate"]
        sample["extracted"] = extract(sample["mixture"], enrollment=sample["enrollment"], sampling_rate=rate)["audio"]
        tokens = MAX_TOKENS_PER_SECOND * (1 + len(sample["mixture"]) // rate)
        for name, texts in hypotheses.items():
            generation = {"language": "en", "num_beams": 1, "max_new_tokens": tokens}
            text = recognize({"raw": sample[name], "sampling_rate": rate}, generate_kwargs=generation)["text"]
            texts.append(normalize(text))
    print(f"{len(references)} samples, {sum(len(text.split()) for text in references)} words")
    for name, texts in hypotheses.items():
        print(f"{name}: word error rate {word_error_rate(texts, references):.1%}")


if __name__ == "__main__":
    main()
