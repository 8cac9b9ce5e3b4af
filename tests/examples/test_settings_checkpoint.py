"""Checkpoints with unusual settings, as their own libraries save and run them."""

import itertools

import numpy as np
import pytest
from PIL import Image

from examples import gpt2_model, llama_model, minilm, minilm_model, script, t5_model
from examples.chat_template import ChatTemplate
from examples.decoding import Session
from examples.hub import model_folder
from examples.images import Preprocessor
from examples.t5 import TEXTS
from tests.examples.checkpoints import byte_tokenizer, write_settings
from tests.examples.test_settings import TEMPLATES

pytestmark = pytest.mark.download

GREEDY = {"max_new_tokens": 24, "do_sample": False}


def t5_answers(folder, tokens, mask):
    config, weights = t5_model.Config.read(folder), t5_model.read_weights(folder)
    programs = t5_model.stage_encoder(config), t5_model.stage_decoder(config)
    session = t5_model.Session(config, *(staged.compile(weights) for staged in programs))
    return np.transpose(list(session.generate(tokens, mask, 24))).tolist()


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_that_is_saved_again(tmp_path, name):
    import torch
    import transformers

    folder = model_folder(name)
    reference = transformers.T5ForConditionalGeneration.from_pretrained(folder)
    reference.generation_config.update(eos_token_id=[1, 5], no_repeat_ngram_size=1, min_length=5)
    reference.save_pretrained(tmp_path)
    tokens, mask = script.padded_batch(script.read_tokenizer(folder), TEXTS)
    answers = reference.generate(torch.tensor(tokens), attention_mask=torch.tensor(mask), **GREEDY)
    assert t5_answers(tmp_path, tokens, mask) == answers[:, 1:].tolist()


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token_id": list(range(8)), "min_new_tokens": 5},
        {"repetition_penalty": 1.7, "suppress_tokens": [3, 4], "forced_bos_token_id": 9},
        {"no_repeat_ngram_size": 2, "begin_suppress_tokens": list(range(20))},
        {"bad_words_ids": [[a, b] for a in range(24) for b in range(a)], "min_length": 9},
    ],
)
def test_generation_settings_and_a_head_of_its_own(tmp_path, kind, settings):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 32, "initializer_range": 0.5, "tie_word_embeddings": False}
    config = getattr(transformers, f"{kind}Config")(**sizes, bos_token_id=1, eos_token_id=23)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.generation_config.update(**settings)
    reference.save_pretrained(tmp_path)
    model = gpt2_model if kind == "GPT2" else llama_model
    ours = model.Config.read(tmp_path)
    session = Session(ours, model.stage(ours).compile(model.read_weights(tmp_path)))
    for prompt in ([11], [12, 13, 12]):
        theirs = reference.generate(torch.tensor([prompt]), **GREEDY)[0, len(prompt) :].tolist()
        expected = [token for token in theirs if token not in ours.stop_tokens]
        assert list(itertools.islice(session.generate(prompt), 24)) == expected


@pytest.mark.parametrize("template", TEMPLATES)
def test_chat_templates(tmp_path, template):
    import transformers

    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), chat_template="{{ bos_token }}" + template, bos_token="^"
    )
    theirs.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "<é> & 'you'"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert ChatTemplate(tmp_path).render(messages) == expected


def test_a_sentence_model_with_every_setting(tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    encoder = modules.Transformer(str(model_folder("sentence-transformers/all-MiniLM-L6-v2")))
    pooling = modules.Pooling(384, modules.Pooling.POOLING_MODES)
    gelu = modules.Dense(32, 16, bias=False, activation_function=torch.nn.GELU())
    theirs = SentenceTransformer(
        modules=[encoder, pooling, modules.Dense(6 * 384, 32), modules.Normalize(), gelu],
        prompts={"query": "query: "},
        default_prompt_name="query",
        truncate_dim=12,
        similarity_fn_name="manhattan",
        device="cpu",
    )
    theirs.max_seq_length = 12
    theirs.save(str(tmp_path), create_model_card=False)
    config, sentences = minilm_model.Config.read(tmp_path), ["Hi", *minilm.SENTENCES]
    run = minilm_model.stage(config).compile(minilm_model.read_weights(tmp_path))
    vectors = run(*minilm.padded_batch(tmp_path, config, sentences)).to_numpy()
    np.testing.assert_allclose(vectors, theirs.encode(sentences), rtol=0, atol=1e-5)
    expected = theirs.similarity(vectors[0], vectors[1]).item()
    assert minilm.read_similarity(tmp_path)(*vectors[:2]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1, "resample": 2},
        {"do_rescale": False, "do_normalize": False, "crop_pct": 0.5},
    ],
)
def test_pixels(tmp_path, settings):
    import transformers

    write_settings(tmp_path, preprocessor_config={"size": {"shortest_edge": 32}, **settings})
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(51, 70, 3), dtype="u1"))
    image.save(tmp_path / "noise.png")
    expected = transformers.ConvNextImageProcessorPil.from_pretrained(tmp_path)(image)
    pixels = Preprocessor.read(tmp_path).pixels(tmp_path / "noise.png")
    np.testing.assert_allclose(pixels, expected["pixel_values"][0], atol=1e-6)
