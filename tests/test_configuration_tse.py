import inspect
import re

import pytest

import hf_tse
from hf_tse import InputError, TSEConfig, modeling_tse
from tests import tiny


def make_injection(feature, **settings):
    return {"features": [feature], "injections": [{"feature": feature, **settings}]}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"separator": "tfgridnet"}, "Unknown separator 'tfgridnet'. Did you mean 'tf_gridnet'"),
        ({"features": ["tfmap"]}, "Unknown feature 'tfmap'. Did you mean 'tf_map'"),
        ({"features": ["smell"]}, "Unknown feature 'smell'. Choose from: .*usef"),
        ({"features": []}, "identifies the target"),
        ({"features": ["ipd", "delta_stft"]}, "'ipd', 'delta_stft'.* identifies the target"),
        ({"separator_config": {"hiden_size": 8}}, "Unknown bsrnn setting 'hiden_size'"),
        ({"separator_config": {"hidden_size": 0}}, "`hidden_size` must be positive"),
        ({"separator_config": {"hidden_size": "8"}}, "hidden_size.*expected int"),
        ({"cue_configs": {"speeker": {}}}, "Unknown cue of this model 'speeker'"),
        ({"cue_configs": {"speaker": {"sampling_rate": 8000}}}, "'tf_map'.*'bsrnn'.*8000 Hz against 16000"),
        ({"cue_configs": {"speaker": {"n_fft": 256}}}, "'tf_map'.*'bsrnn'.*n_fft=256"),
        ({"injection": []}, "Did you mean 'injections'"),
        ({"injections": [{"feature": "usef"}]}, "Unknown feature of this model 'usef'"),
        ({"injections": [{"feature": "tf_map"}] * 2}, "injected twice at 'input'"),
        ({"injections": {"feature": "tf_map"}}, "Bad model setting.*injections"),
        ({"injections": ["tf_map"]}, "Bad model setting.*injections"),
        (make_injection("tf_map", fusion="mul"), "Unknown fusion 'mul'"),
        (make_injection("tf_map", place="input"), "Unknown injection setting 'place'"),
        (make_injection("tf_map", site="block.6"), "'tf_map'.*'bsrnn' at 'block.6'.*no such site"),
        (make_injection("tf_map", site="state"), "'tf_map'.*'bsrnn' at 'state'.*time-frequency map"),
        (make_injection("tf_map", site="block.0") | {"separator": "dpccn"}, "'tf_map'.*'dpccn'.*time-frequency map"),
        (
            make_injection("tf_map", site="spectrum") | {"separator": "conv_tasnet"},
            "'tf_map'.*'conv_tasnet' at 'spectrum'",
        ),
        (make_injection("fbank", site="spectrum"), "'fbank'.*'bsrnn'.*only time-frequency maps"),
        (make_injection("fbank", site="state", fusion="multiply"), "'fbank'.*'bsrnn' at 'state'.*zero"),
        ({"separator": "nbc2", "features": ["init_state_emb"]}, "'init_state_emb'.*'nbc2' at 'state'"),
        ({"separator": "dpccn", "separator_config": {"causal": True}}, "'dpccn' has no causal form"),
        ({"features": ["keywords"], "separator_config": {"causal": True}}, "'keywords'.*'bsrnn'.*causal"),
    ],
)
def test_invalid_composition_error_names_cause(overrides, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        TSEConfig.compose(**{"separator": "bsrnn", "features": ["tf_map"]} | overrides)


def test_site_pattern_expands_to_every_block_in_order():
    config = TSEConfig.compose("tf_gridnet", **make_injection("speaker_embedding", site="block.*", fusion="film"))
    assert [(injection.site, injection.fusion) for injection in config.injection_list] == [
        (f"block.{n}", "film") for n in range(6)
    ]


def test_model_source_names_no_cue_or_separator():
    names = {*tiny.SEPARATORS, *tiny.CUES, *tiny.CUE_OF_FEATURE}
    names |= {argument for cue in tiny.CUES for argument in hf_tse.CUES[cue].preparer_class.arguments}
    # Only the class docstring's example may name them. Identifiers are split, to catch `SpeakerEncoder` too.
    code = re.sub(r"(?m)^ *>>> .*", "", inspect.getsource(modeling_tse))
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", code).lower()
    assert [name for name in names if f"_{name}_" in words] == []
