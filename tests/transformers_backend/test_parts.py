"""The parts that need no model, on seeded random input."""

import random
from collections import Counter
from itertools import chain, pairwise
from operator import attrgetter

import numpy as np
import pytest

from tritoncore_transformers.generation.engine import Sampling
from tritoncore_transformers.generation.sampler import Sampler
from tritoncore_transformers.generation.stops import Stops
from tritoncore_transformers.routes.tools import CallReader, Function, Tool, Toolbox


def divided(text, rng):
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=5)), len(text)]
    return [text[start:end] for start, end in pairwise(cuts)]


def test_a_stream_stops_at_the_same_place_however_it_is_divided():
    rng = random.Random(0)
    for _ in range(2000):
        text, *words = ("".join(rng.choices("abc", k=rng.randint(0, n))) for n in (12, 4, 3))
        stops = Stops(words)
        shown = "".join(map(stops.feed, divided(text, rng)))
        ends = [(text.index(w) + len(w), text.index(w)) for w in words if w and w in text]
        assert (shown + stops.held, stops.found) == (text, bool(ends))
        assert not ends or shown == text[: min(ends)[1]]


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ('{"name": "f", "parameters": {"a": 1}}', "", ['{"a": 1}']),
        (' [{"name": "f", "arguments": {}}, {"name": "f"}]', "", ["{}", "{}"]),
        ('Sure.<tool_call>{"name": "f", "arguments": "{}"}', "Sure.", ["{}"]),
        ('{"name": "other"}', None, []),
        ("[1] is a footnote", None, []),
        ("[]", None, []),
        ("<tool_call>nonsense</tool_call>", None, []),
        ("a < b <tool", None, []),
    ],
)
def test_calls_are_told_from_content(text, content, arguments):
    rng = random.Random(0)
    for _ in range(20):
        reader = CallReader(Toolbox([Tool("function", Function("f"))], "auto", True))
        shown = "".join(map(reader.feed, divided(text, rng)))
        rest, calls = reader.finish()
        assert shown + rest == (text if content is None else content)
        assert [call["function"]["arguments"] for call in calls] == arguments


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [16 / 30, 9 / 30, 4 / 30, 1 / 30]),
        ({"top_k": 3}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"top_p": 0.6}, [4 / 7, 3 / 7, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"min_p": 0.6}, [4 / 7, 3 / 7, 0, 0]),
        ({"logit_bias": {0: -100}}, [0, 3 / 6, 2 / 6, 1 / 6]),
        ({"ignore_eos": True}, [4 / 9, 3 / 9, 2 / 9, 0]),
        ({"temperature": 0, "frequency_penalty": 1}, [0.25] * 4),
    ],
)
def test_sampling_follows_its_options(options, shares):
    sampler = Sampler(Sampling(**{"temperature": 1, "seed": 0} | options), [], [3], None)
    logits = np.log(np.float32([0.4, 0.3, 0.2, 0.1]))
    counts = Counter(sampler.choose(logits)[0] for _ in range(2000))
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.035)


def test_groups_cover_every_text_within_the_budget():
    from tritoncore_transformers.runtime.groups import packed_groups, padded_groups

    rng, padded, real = np.random.default_rng(0), 0, 0
    for count in rng.integers(1, 128, 100):
        lengths = sorted(int(each) + 2 for each in rng.lognormal(3.6, 0.9, count))
        groups = [lengths[cut] for cut in padded_groups(lengths, 512, 30)]
        assert all(len(group) == 1 or len(group) * group[-1] <= 512 for group in groups)
        padded += sum(len(group) * group[-1] for group in groups)
        real += sum(lengths)
        packed = [lengths[cut] for cut in packed_groups(lengths, 512, 2)]
        assert all(sum(group) <= 512 + group[-1] for group in packed)
        assert list(chain(*groups)) == list(chain(*packed)) == lengths
    assert padded < 1.25 * real


def test_packing_and_onednn_change_no_familys_results():
    import torch
    import transformers

    from tritoncore_transformers.runtime.linear import use_onednn
    from tritoncore_transformers.runtime.packing import LAYERS, pack

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
    for family in [*LAYERS, "mpnet"]:
        config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.3)
        model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
        texts = [torch.randint(5, 99, (length,)) for length in (3, 21, 7)]
        alone = [model(text[None]).last_hidden_state[0] for text in texts]
        weights = {name: each for name, each in model.named_parameters() if each.ndim == 2}
        use_onednn(model)
        assert all(attrgetter(name)(model).equal(each) for name, each in weights.items())
        assert pack(model) == (family != "mpnet")
        ids = torch.nn.utils.rnn.pad_sequence(texts, True, config.pad_token_id)
        together = model(ids, attention_mask=(ids > 4).long()).last_hidden_state
        for got, expected in zip(together, alone, strict=True):
            assert torch.allclose(got[: len(expected)], expected, atol=1e-3), family
