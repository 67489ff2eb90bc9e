"""Each kind of decoder gets its fast form, and every instruction set ranks as the decoder does."""

import numpy as np
import pytest
import torch

from rgat_bench.backends.fused.cpu import instruction_sets as isas
from rgat_bench.backends.ranking import rankers
from rgat_bench.backends.ranking.selecting import Heaps, put_in_order
from rgat_bench.engine.links.known import nothing_excluded
from rgat_bench.links.forms import VectorForm, ranking_form
from rgat_bench.links.recording import RECORDED_PAIRS, Recorder
from tests.links.models import DECODERS, DOT_PRODUCTS, PERCEPTRONS, WIDTH, Decoding, assert_best


@torch.no_grad()
def recorded(name):
    torch.manual_seed(0)
    module = Decoding(DECODERS[name]).eval()
    with Recorder() as recorder:
        rows = [recorder.rows(side, 0, torch.zeros(RECORDED_PAIRS, WIDTH)) for side in (0, 1)]
        scores = DECODERS[name](module, *rows)
    return module, recorder.decoder(scores, (WIDTH, WIDTH))


@torch.no_grad()
def assert_ranks(ranker, module, sources=23, targets=333, scale=1):
    u, v = scale * torch.randn(sources, WIDTH), scale * torch.randn(targets, WIDTH)
    expected = module.decode_rows(module, u.repeat_interleave(targets, 0), v.repeat(sources, 1))
    is_allowed = torch.rand(targets) < 0.9
    ranker.put(table := ranker.new_table(targets), np.arange(targets), v.numpy())
    heaps = Heaps.empty(sources, 9)
    ranker.offer(
        u.numpy(), rankers.Targets(table, is_allowed.numpy()), heaps, nothing_excluded(sources)
    )
    put_in_order(heaps)
    allowed = expected.view(sources, targets).masked_fill(~is_allowed, -torch.inf)
    assert_best(list(map(torch.from_numpy, heaps)), allowed)
    return heaps, allowed


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_takes_the_fastest_form_that_gives_its_scores(name):
    module, decoder = recorded(name)
    form = ranking_form(decoder)
    assert isinstance(form, VectorForm) == (name in DOT_PRODUCTS | PERCEPTRONS)
    assert (getattr(form, "weights", None) is not None) == (name in PERCEPTRONS)
    assert_ranks(rankers.ranker_for(decoder, threads=1), module)


@pytest.mark.parametrize("name", ["dot", "perceptron"])
@pytest.mark.parametrize("kind", [isas.Avx512, isas.Avx2, isas.Neon], ids=lambda kind: kind.name)
def test_each_instruction_set_ranks_any_number_of_sources_on_several_threads(
    monkeypatch, kind, name
):
    monkeypatch.setattr(rankers, "_PRODUCTS_PER_THREAD", 10_000)
    module, decoder = recorded(name)
    ranker = rankers.KernelRanker(decoder, ranking_form(decoder), 3, kind("fp32", lowered=True))
    for sources in (*range(1, 8), 500):
        assert_ranks(ranker, module, sources)


def test_scores_that_a_sigmoid_makes_equal_are_ties():
    module, decoder = recorded("sigmoid")
    heaps, allowed = assert_ranks(rankers.ranker_for(decoder, threads=1), module, scale=1e3)
    assert (
        heaps.targets.tolist()
        == allowed.argsort(dim=1, descending=True, stable=True)[:, :9].tolist()
    )
