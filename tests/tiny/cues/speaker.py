from tests.tiny.voices import synthesize_voice

SETTINGS = {
    "backbone_width": 16,
    "embedding_size": 8,
    "ecapa_pooled_width": 16,
    "resnet_depths": [1, 1, 1, 1],
    "usef_width": 4,
    "usef_heads": 2,
}


def make_arguments(speaker, voices, rng):
    return {"enrollment": synthesize_voice(speaker, rng.uniform(0.6, 0.8), rng)}
