"""Tiny transformers speech models, saved as published ones are."""

import torch
import transformers

_WHISPER = {
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim", "vocab_size", "max_target_positions"], 8),
    **dict.fromkeys(["encoder_layers", "encoder_attention_heads", "decoder_layers", "decoder_attention_heads"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    "max_source_positions": 50,
}
_WAVEFORM = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "num_conv_pos_embeddings"], 8),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_conv_pos_embedding_groups"], 2),
    "conv_dim": [4] * 7,
}


def save_speech_model(kind, folder, **settings):
    torch.manual_seed(0)
    auto = transformers.AutoModelForSpeechSeq2Seq if kind == "whisper" else transformers.AutoModelForCTC
    config = transformers.AutoConfig.for_model(kind, **(_WHISPER if kind == "whisper" else _WAVEFORM) | settings)
    model = auto.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def save_tiny_whisper(directory):
    """A random model with the tokenizer, feature extractor and generation config that transcription needs."""
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = {token: index for index, token in enumerate(["a", "b", "Ġ", *special])}
    sizes = {"max_source_positions": 1500, "max_target_positions": 64}
    save_speech_model("whisper", directory, **sizes)
    transformers.WhisperTokenizer(ids, extra_special_tokens=special).save_pretrained(directory)
    (directory / "normalizer.json").write_text("{}")
    transformers.WhisperFeatureExtractor().save_pretrained(directory)
    transformers.GenerationConfig(
        eos_token_id=ids["<|endoftext|>"],
        pad_token_id=ids["<|endoftext|>"],
        decoder_start_token_id=ids["<|startoftranscript|>"],
        no_timestamps_token_id=ids["<|notimestamps|>"],
        lang_to_id={"<|en|>": ids["<|en|>"]},
        task_to_id={"transcribe": ids["<|transcribe|>"]},
        is_multilingual=True,
    ).save_pretrained(directory)
