"""The examples follow a checkpoint's settings, or refuse them."""

import dataclasses
import json
from datetime import datetime

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

from examples import gpt2_model, llama_model, minilm, minilm_model, t5_model
from examples.chat_template import ChatTemplate
from examples.generation import Rules
from examples.images import Preprocessor
from examples.sentence_head import Head, HeadConfig, read_head_weights
from examples.streaming import stream_text
from stagec import Tensor, compilation
from tests.examples.checkpoints import write_checkpoint, write_settings
from tests.examples.configs import MINILM
from tests.helpers import sample

each_generator = pytest.mark.parametrize("model", [gpt2_model, llama_model, t5_model])


@each_generator
def test_generation_settings_come_before_those_of_the_model(tmp_path, model):
    write_settings(tmp_path, config={"eos_token_id": 2, "no_repeat_ngram_size": 3})
    config = model.Config.read(tmp_path)
    assert (config.eos_token_id, config.rules) == (2, Rules(no_repeat_ngram_size=3))
    settings = {"eos_token_id": [2, 7], "repetition_penalty": 1.5, "min_length": None}
    config = model.Config.read(write_settings(tmp_path, generation_config=settings))
    assert (config.eos_token_id, config.rules) == ([2, 7], Rules(repetition_penalty=1.5))
    with pytest.raises(ValueError, match="stop_strings"):
        model.Config.read(write_settings(tmp_path, generation_config={"stop_strings": ["."]}))


@pytest.mark.parametrize(
    ("rules", "token"),
    [
        (Rules(), 0),
        (Rules(repetition_penalty=3), 2),
        (Rules(no_repeat_ngram_size=1), 2),
        (Rules(no_repeat_ngram_size=2), 1),
        (Rules(no_repeat_ngram_size=4), 0),
        (Rules(bad_words_ids=[[1, 0], [0, 1]]), 1),
        (Rules(suppress_tokens=[0, 1, 2]), 3),
        (Rules(begin_suppress_tokens=[0]), 0),
        (Rules(min_new_tokens=2), 1),
        (Rules(min_length=3), 0),
    ],
)
def test_rules_of_generation(rules, token):
    assert rules.choose(np.float32([4, 3, 2, 1]), [1, 0, 1], 2, [0]) == token


@each_generator
def test_a_head_among_the_weights_is_used(tmp_path, model):
    write_checkpoint(tmp_path, {"lm_head.weight": sample(2)}, config={"tie_word_embeddings": True})
    assert not model.Config.read(tmp_path).tie_word_embeddings


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 0.25),
        ({"tie_word_embeddings": False}, 1),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, 1),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": True}, 0.25),
    ],
)
@pytest.mark.parametrize("name", ["shared.weight", "lm_head.weight"])
def test_t5_scales_by_its_settings_and_not_by_its_head(tmp_path, settings, scale, name):
    write_checkpoint(tmp_path, {name: sample(2)}, config={"d_model": 16, **settings})
    assert t5_model.Config.read(tmp_path).output_scale == scale


def test_another_kind_of_rope_scaling_is_refused(tmp_path):
    write_settings(tmp_path, config={"rope_parameters": {"type": "yarn", "factor": 2}})
    with pytest.raises(ValueError, match="yarn"):
        llama_model.Config.read(tmp_path)


LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "frequencies"),
    [
        ({"type": "linear", "factor": 2}, [0.5, 0.05, 0.005]),
        ({"rope_type": "llama3", "factor": 8, **LLAMA3}, [1, 0.0427512, 0.00125]),
    ],
)
def test_rope_scaling_slows_the_rotations(tmp_path, key, rope, frequencies):
    write_settings(tmp_path, config={key: rope, "head_dim": 6, "rope_theta": 1000})
    rotation = llama_model.Rotation.at(Tensor([1]), llama_model.Config.read(tmp_path))
    np.testing.assert_allclose(rotation.sin, np.sin([frequencies]), rtol=1e-5)


def test_a_stream_keeps_the_spaces_of_a_sentencepiece_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({"▁Hello": 0, "▁world": 1, "s": 2}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    assert list(stream_text([0, 1, 2], tokenizer.decode)) == ["Hello", " world", "s"]


TEMPLATES = {
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é>"}',
    "{{ [1] | tojson(indent=1) }}{{ 'é' | tojson(ensure_ascii=True) }}": '[\n 1\n]"\\u00e9"',
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i == 3 %}{% break %}{% endif %}"
    "{{ i }}{% endfor %}": "02",
    "a{% generation %}b{% endgeneration %}c": "abc",
    "{{ tools is none }} {{ documents is none }} {{ add_bos_token }}": "True True ",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_chat_templates(tmp_path, template):
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": template}]
    write_settings(tmp_path, tokenizer_config={"chat_template": named, "add_bos_token": True})
    text = ChatTemplate(tmp_path).render([{"role": "user", "content": "<é>"}])
    assert text == TEMPLATES[template]


def test_a_chat_template_knows_the_date_and_older_special_tokens(tmp_path):
    write_settings(
        tmp_path,
        tokenizer_config={"chat_template": "{{ bos_token }}{{ strftime_now('%Y') }}"},
        special_tokens_map={"bos_token": {"content": "<s>"}},
    )
    before, text = datetime.now().year, ChatTemplate(tmp_path).render([])
    assert text in (f"<s>{before}", f"<s>{before + 1}")


def write_modules(folder, *modules):
    listing = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for number, (kind, settings) in enumerate(modules, 1):
        (path := folder / f"{number}_{kind}").mkdir()
        write_settings(path, config=settings)
        listing.append({"type": f"sentence_transformers.models.{kind}", "path": path.name})
    (folder / "modules.json").write_text(json.dumps(listing))


def embedded(folder):
    """The vectors of three tokens, and what the head makes of them before two of padding."""
    x, mask = sample(1, 5, 4), np.array([[1, 1, 1, 0, 0]])
    run = compilation.compile(Head(HeadConfig.read(folder)), read_head_weights(folder, ""))(x, mask)
    return x[0, :3], run(x, mask).to_numpy()[0]


def test_every_pooling(tmp_path):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    write_modules(tmp_path, ("Pooling", {"pooling_mode": modes}))
    x, vector = embedded(tmp_path)
    expected = [x[2], x[0], x.max(0), x.mean(0), x.sum(0) / 3**0.5, [1, 2, 3] @ x / 6]
    np.testing.assert_allclose(vector, np.concatenate(expected), atol=1e-6)


def test_a_projection_a_norm_and_a_cut(tmp_path):
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    dense = {"in_features": 4, "out_features": 3, "activation_function": "torch.nn.Tanh"}
    write_modules(tmp_path, ("Pooling", flags), ("Dense", dense), ("Normalize", {}))
    write_settings(tmp_path, config_sentence_transformers={"truncate_dim": 2})
    weight, bias = sample(3, 4), sample(3)
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors"
    )
    x, vector = embedded(tmp_path)
    projected = np.tanh(weight @ x[0] + bias)
    np.testing.assert_allclose(vector, projected[:2] / np.linalg.norm(projected), atol=1e-6)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([("Pooling", {"pooling_mode": "median"})], "pooling_mode.*'median'"),
        ([("Pooling", {}), ("LayerNorm", {})], "after the pooling.*'LayerNorm'"),
        ([("Pooling", {}), ("Dense", {"use_residual": True})], "use_residual"),
        ([("WeightedLayerPooling", {}), ("Pooling", {})], "must begin with"),
    ],
)
def test_other_modules_are_refused(tmp_path, modules, message):
    write_modules(write_settings(tmp_path, config={}), *modules)
    with pytest.raises(ValueError, match=message):
        minilm_model.MiniLM(minilm_model.Config.read(tmp_path))


def test_a_sentence_gets_the_prompt_the_case_and_the_length_of_its_model(tmp_path):
    write_checkpoint(tmp_path, {}, config=dataclasses.asdict(MINILM))
    expected, _ = minilm.padded_batch(tmp_path, MINILM, ["q: abc"])
    write_settings(
        tmp_path,
        tokenizer_config={"model_max_length": 6},
        sentence_bert_config={"do_lower_case": True},
        config_sentence_transformers={"prompts": {"query": "q: "}, "default_prompt_name": "query"},
    )
    assert minilm.padded_batch(tmp_path, MINILM, ["ABCDEF"])[0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"image_processor_type": "ViTImageProcessor"},
        {"size": {"height": 224, "width": 224}},
        {"do_center_crop": True},
    ],
)
def test_other_ways_to_cut_an_image_are_refused(tmp_path, settings):
    with pytest.raises(ValueError, match="must"):
        Preprocessor.read(write_settings(tmp_path, preprocessor_config=settings))
