SETTINGS = {
    "hidden_size": 8,
    "feed_forward_size": 16,
    "attention_heads": 2,
    "keyword_layers": 1,
    "audio_layers": 2,
    "conv_kernel_size": 3,
    "mel_bins": 16,
    "embedding_size": 8,
}
PHRASES = [("Hello there", "hello, world!"), ("six quick kicks", "66"), ("purple", "a purple moon")]


def make_arguments(speaker, voices, rng):
    return {"keywords": PHRASES[speaker][rng.integers(2)]}
