"""Buffers under threads, and the dtypes that an engine from a file takes."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch

import castiron
from castiron._frontends.torch import exports
from tests.pytorch.checking import as_module
from tests.support.devices import TUNED_DEVICES


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.eval()

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("is_loaded", [False, True], ids=["compiled", "loaded"])
def test_threads_lose_no_update(is_loaded, device):
    x = torch.zeros(4, 64, device=device)
    engine = castiron.compile(Tally().to(device), x, device=device)
    engine = copy.deepcopy(engine) if is_loaded else engine

    def count(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [int(y[0, 0]) for y in [engine(x) for _ in range(250)]]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sorted(n for counts in pool.map(count, range(4)) for n in counts) == list(range(1, 1001))


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_call_with_a_bad_index_leaves_the_state_as_it_was(device):
    class Total(Tally):
        def forward(self, table, ids):
            return self.calls.add_(table[ids].sum()) + 0

    table, ids = torch.arange(4.0, device=device), torch.tensor([1, 2], device=device)
    engine = castiron.compile(Total().to(device), (table, ids), device=device)
    assert engine(table, ids) == 3
    with pytest.raises(castiron.InputError, match="index 9"):
        engine(table, ids + 7 * (ids == 2))
    assert engine(table, ids) == 6


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_bad_index_takes_back_many_updates_of_a_cache(device):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(6000, 5))

        def forward(self, places, values, reads):
            return self.rows.index_copy_(0, places, values)[reads]

    places, values = torch.randperm(6000, device=device)[:5000], torch.randn(5000, 5, device=device)
    reads = torch.arange(5500, device=device)
    engine = castiron.compile(Cache().to(device).eval(), (places, values, reads), device=device)
    expected = Cache().to(device)(places, values, reads)
    assert engine(places, values, reads).equal(expected)
    with pytest.raises(castiron.InputError, match="index 7000"):
        engine(places // 2, values + 1, torch.full_like(reads, 7000))
    assert engine(places[:2], values[:2], reads).equal(expected)


def reloaded(function, *examples):
    return castiron.load(
        castiron.compile(as_module(function), examples, device="cpu").to_bytes(), device="cpu"
    )


def test_a_file_refuses_a_dtype_that_pytorch_may_treat_differently():
    q, keep = torch.randn(1, 2, 3, 8), torch.ones(3, 3).tril().bool()
    attend = reloaded(
        lambda q, m: torch.nn.functional.scaled_dot_product_attention(q, q, q, m), q, keep.float()
    )
    for mask in (keep, keep.numpy(), keep.tolist(), keep.double(), keep.half(), keep.to(torch.uint8)):
        with pytest.raises(castiron.InputError, match="was traced with float32"):
            attend(q, mask)
    assert attend(q, keep.float().tolist()).equal(attend(q, keep.float()))
    with pytest.raises(castiron.InputError, match="is int32"):
        reloaded(lambda n: n * n, torch.arange(3))(torch.tensor([2**16], dtype=torch.int32))


def test_a_file_takes_indices_of_either_width():
    table, ids = torch.nn.Embedding(9, 4), torch.tensor([[1, 8], [0, 3]])
    assert reloaded(table, ids)(ids.int()).equal(table(ids))


def test_the_export_that_was_used_longest_ago_is_the_one_freed(monkeypatch):
    monkeypatch.setattr(exports.Exports, "CAPACITY", 3)
    engine = castiron.compile(as_module(lambda x: x * float(len(x))), torch.ones(2), device="cpu")
    for length in (3, 4):
        engine(torch.ones(length))
    stale = weakref.ref(engine._executor.cores()[-1])
    for length in (3, 5, 3):
        assert engine(torch.ones(length)).tolist() == [length] * length
    gc.collect()
    assert stale() is None
    assert engine.report.compilations == 4


def exported_to(path):
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)), path)
    return path


def test_saving_never_replaces_the_program_that_an_engine_came_from(tmp_path):
    before = (path := exported_to(tmp_path / "m.pt2")).read_bytes()
    with pytest.raises(castiron.InputError, match="the model was read from it"):
        castiron.compile(tmp_path, device="cpu").save(path)
    assert path.read_bytes() == before


def test_a_program_that_is_rewritten_while_pytorch_reads_it_is_refused(tmp_path, monkeypatch):
    path, load = exported_to(tmp_path / "m.pt2"), torch.export.load

    def load_beside_a_writer(*arguments, **options):
        program = load(*arguments, **options)
        exported_to(path)
        return program

    monkeypatch.setattr(torch.export, "load", load_beside_a_writer)
    with pytest.raises(castiron.ModelError, match="changed while it was being read"):
        castiron.compile(path, device="cpu")
