"""A tiny release in DAE-TSE's layout, with random weights."""

import zlib

import numpy as np
import torch
import yaml

HIDDEN_SIZE, INNER_SIZE, MEL_BINS, KERNEL, AUDIO_LAYERS, CUE, FEATURES, BLOCKS = 8, 12, 16, 3, 3, 6, 4, 2
BANDS = [3] * 15 + [6] * 10 + [16] * 5 + [64, 8]


def make_encoder_config():
    layer = {
        "size": HIDDEN_SIZE,
        "self_att": "MultiHeadAtt",
        "self_att_config": {"n_feats": HIDDEN_SIZE, "n_head": 2},
        "feed_forward_config": {"dim": [HIDDEN_SIZE, INNER_SIZE, HIDDEN_SIZE]},
    }
    audio_layer = layer | {
        "cross_att": "MultiHeadCrossAtt",
        "corss_att_config": {"n_feats": HIDDEN_SIZE, "n_head": 1, "norm": "LayerNorm"},
        "conv_config": {"channels": HIDDEN_SIZE, "kernel_size": KERNEL},
    }
    pooling = {"type": "learnable_weights", "layer_indices": [0, 2], "use_softmax": False}
    audio = {"input_trans": {"dim": HIDDEN_SIZE}, "num_mel_bins": MEL_BINS, "transformer_config": audio_layer}
    return {
        "audio_net_config": audio,
        "kw_net_config": {"input_trans": {"dim": HIDDEN_SIZE}, "num_phn_token": 74, "transformer_config": layer},
        "num_audio_block": AUDIO_LAYERS,
        "num_kw_block": 1,
        "sv_net_config": {"front_output_size": HIDDEN_SIZE, "num_classes": 5, "pooling_conf": pooling},
    }


def make_model_config(multi_fuse):
    adapter = {"input_dim": HIDDEN_SIZE, "num_layer": 3, "output_dim": CUE}
    model = {
        "asr_encoder": {"model_name": "TCASREncoder", "checkpoint_path": "exp/kce/epoch_149.pt", "fnn": adapter},
        "cue_emb_dim": CUE,
        "cue_fuse": {"fuse_type": "FiLM", "multi_fuse": multi_fuse},
        "feature_dim": FEATURES,
        "num_repeat": BLOCKS,
    }
    return {"model": {"tse_model": "DAE-BSRNN"}, "model_args": {"tse_model": model}}


def _add_prefix(prefix, layers):
    return {f"{prefix}.{name}": shape for name, shape in layers.items()}


def _get_encoder_shapes():
    """The shape of each layer's weight."""
    norm, square = (HIDDEN_SIZE,), (HIDDEN_SIZE, HIDDEN_SIZE)
    feed_forward = {"w1": (INNER_SIZE, HIDDEN_SIZE), "w2": (HIDDEN_SIZE, INNER_SIZE)}
    keyword_layer = {"input_norm": norm, "fnn_norm": norm} | _add_prefix("feed_forward", feed_forward)
    keyword_layer |= _add_prefix("self_att", dict.fromkeys(["q", "k", "v", "linear_out"], square))
    audio = keyword_layer | {"conv_norm": norm, "macaron_norm": norm} | _add_prefix("macaron_layer", feed_forward)
    audio |= {f"cross_att.{name}.{index}": shape for name in "qkv" for index, shape in enumerate((norm, square))}
    audio |= {
        "cross_att.linear_out": square,
        "conv_layer.norm": norm,
        "conv_layer.depthwise_conv": (HIDDEN_SIZE, 1, KERNEL),
    }
    audio |= {
        "conv_layer.pointwise_conv1": (2 * HIDDEN_SIZE, HIDDEN_SIZE, 1),
        "conv_layer.pointwise_conv2": (*square, 1),
    }
    layers = {
        "au_conv.0": (HIDDEN_SIZE, 1, 3, 3),
        "au_conv.2": (*square, 3, 3),
        "au_conv_trans": (HIDDEN_SIZE, 3 * HIDDEN_SIZE),
    }
    layers |= {f"{side}_input_projection.w{index}": square for side in ("speech", "keyword") for index in (1, 2)}
    layers |= {"asr_phn_criterion.linear_project": (74, HIDDEN_SIZE), "sv_ce_crit.linear_project": (5, HIDDEN_SIZE)}
    for index in range(AUDIO_LAYERS):
        layers |= _add_prefix(f"speech_transformer.{index}", audio)
    return layers | _add_prefix("keyword_transformer.0", keyword_layer)


def _sample_tensors(layers, other_shapes):
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()} | other_shapes
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape) / np.prod(shape[1:]) ** 0.5
        is_gain = len(shape) == 1 and name.endswith(("weight", "running_var"))
        tensors[name] = torch.tensor(1 + values / 2 if is_gain else values, dtype=torch.float32)
    return tensors


def make_encoder_state():
    norms = [f"speech_transformer.{index}.conv_layer.norm" for index in range(AUDIO_LAYERS)]
    other_shapes = {f"{norm}.running_{kind}": (HIDDEN_SIZE,) for norm in norms for kind in ("mean", "var")}
    tensors = _sample_tensors(
        _get_encoder_shapes(), other_shapes | {"phn_emb.emb.weight": (74, HIDDEN_SIZE), "sv_ce_crit.weight": (2,)}
    )
    return tensors | {f"{norm}.num_batches_tracked": torch.tensor(7) for norm in norms}


def make_model_state(multi_fuse):
    layers = _add_prefix(
        "asr_encoder.fnn", {0: (HIDDEN_SIZE, HIDDEN_SIZE), 1: (HIDDEN_SIZE, HIDDEN_SIZE), 2: (CUE, HIDDEN_SIZE)}
    )
    wide, lstm, recurrent = 4 * FEATURES, 2 * FEATURES, {}
    for band, bins in enumerate(BANDS):
        layers |= _add_prefix(f"BN.{band}", {0: (2 * bins,), 1: (FEATURES, 2 * bins, 1)})
        mask = {0: (FEATURES,), 1: (wide, FEATURES, 1), 3: (wide, wide, 1), 5: (4 * bins, wide, 1)}
        layers |= _add_prefix(f"mask.{band}", mask)
    gates = {"weight_ih": (4 * lstm, FEATURES), "weight_hh": (4 * lstm, lstm), "bias_ih": (4 * lstm,)}
    gates["bias_hh"] = gates["bias_ih"]
    for block in range(BLOCKS):
        for rnn in (f"separator.separation.{block}.band_{kind}" for kind in ("rnn", "comm")):
            layers |= _add_prefix(rnn, {"norm": (FEATURES,), "proj": (FEATURES, 2 * lstm)})
            recurrent |= {
                f"{rnn}.rnn.{name}_l0{direction}": gates[name] for name in gates for direction in ("", "_reverse")
            }
        if multi_fuse or not block:
            layers |= {f"separator.fuse_layers.{block}.fc.{kind}_fcs.0": (FEATURES, CUE) for kind in ("gamma", "beta")}
    return _sample_tensors(layers, recurrent) | _add_prefix("asr_encoder.tcasr_encoder", make_encoder_state())


def write_release(directory, multi_fuse=False, encoder=None, fbank=None):
    (directory / "kce").mkdir(parents=True)
    (directory / "backbone" / "models").mkdir(parents=True)
    fbank = {"num_mel_bins": MEL_BINS, "frame_length": 25, "frame_shift": 10, "dither": 0.0} | (fbank or {})
    (directory / "kce" / "model.yaml").write_text(yaml.safe_dump(encoder or make_encoder_config()))
    (directory / "kce" / "data.yaml").write_text(yaml.safe_dump({"speech_config": {"feats_config": fbank}}))
    (directory / "backbone" / "config.yaml").write_text(yaml.safe_dump(make_model_config(multi_fuse)))
    torch.save({"model": make_encoder_state()}, directory / "kce" / "epoch_149.pt")
    torch.save({"models": [make_model_state(multi_fuse)]}, directory / "backbone" / "models" / "checkpoint_150.pt")
    return directory


def make_mixture():
    return np.random.default_rng(0).uniform(-0.2, 0.2, 4000).astype(np.float32)
