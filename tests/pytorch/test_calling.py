"""How a compiled module is called, and what it does when a call differs from the example."""

import collections
import copy
import dataclasses
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import castiron
from tests.pytorch.checking import as_module, assert_same, check, check_calls, moved, place_of, rows
from tests.support.devices import TUNED_DEVICES

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Summary:
    total: torch.Tensor
    rows: int
    label: str


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.sum(0)
        return x.mul_(2) + self.total


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] % 4 == 0 else x - 1


def export_free(module, example):
    return torch.export.export(module, example, dynamic_shapes=({0: Dim.AUTO},))


def test_an_example_of_size_one_stays_free():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Flatten(0, 1))
    engine = check(model, [(torch.randn(*shape, 3),) for shape in [(1, 1), (4, 5), (1, 7)]])
    assert engine.report.compilations == 1
    assert [port.shape for port in engine.inputs] == [("input[0]", "input[1]", 3)]


@pytest.mark.parametrize(
    "function",
    [
        Branching(),
        lambda x: x + 1 if x.shape[0] > 1 else -x,
        lambda x: x.squeeze(),
        lambda x: x[:3] * x[:3].shape[0],
    ],
    ids=["remainder", "one", "squeeze", "slice"],
)
def test_a_branch_on_a_size_exports_the_module_again(function):
    engine = check(function, rows(4, 5, 1, 8))
    assert 2 <= engine.report.compilations <= 3


def test_a_batch_of_one_stays_free_where_strides_are_compared():
    def heads_first(x):
        return (
            x[None]
            .squeeze(0)
            .transpose(0, 1)
            .contiguous()
            .permute(1, 2, 0)
            .contiguous()
            .permute(2, 0, 1)
            .contiguous()
        )

    assert check(heads_first, [(torch.randn(n, 4, 8),) for n in (1, 3)]).report.compilations == 1


def test_a_free_axis_may_turn_out_to_broadcast():
    shapes = [((4, 3), (4, 3)), ((1, 3), (5, 3)), ((2, 3), (1, 3))]
    check(lambda a, b: (a + b).reshape(-1), [(torch.randn(a), torch.randn(b)) for a, b in shapes])


@pytest.mark.parametrize("stored_as", ["program", "pt2", "iron"])
def test_a_program_refuses_sizes_that_break_its_guards(stored_as, tmp_path):
    model = export_free(Branching(), rows(4)[0])
    if stored_as == "pt2":
        torch.export.save(model, tmp_path / "model.pt2")
        model = tmp_path / "model.pt2"
    engine = castiron.compile(model, device="cpu")
    if stored_as == "iron":
        engine = castiron.load(engine.to_bytes(), device="cpu")
    check_calls(engine, Branching(), rows(8, 12))
    with pytest.raises(castiron.InputError, match=r"exported for inputs with .*x.shape\[0\] % 4"):
        engine(torch.randn(5, 3))


def test_a_program_checks_its_ranges_and_derived_sizes():
    half = Dim("half", min=3, max=8)
    module = as_module(lambda a, b: a.repeat(2) + b)
    program = torch.export.export(
        module, (torch.randn(4), torch.randn(8)), dynamic_shapes=(({0: half}, {0: 2 * half}),)
    )
    engine = castiron.compile(program, device="cpu")
    check_calls(engine, module, [(torch.randn(n), torch.randn(2 * n)) for n in (3, 8)])
    for sizes in [(2, 4), (9, 18), (4, 1)]:
        with pytest.raises(castiron.InputError, match="exported for inputs with"):
            engine(*map(torch.randn, sizes))


def test_declared_axes_are_named_and_enforced():
    engine = check(nn.Linear(3, 2), rows(2, 1, 8), dynamic_shapes={"input": {0: Dim("batch", max=8)}})
    assert [port.shape for port in engine.inputs + engine.outputs] == [("batch", 3), ("batch", 2)]
    with pytest.raises(castiron.InputError, match="axis 0 was declared to be from 0 to 8"):
        engine(torch.randn(9, 3))
    pinned = castiron.compile(nn.Linear(3, 2).eval(), rows(2)[0], shapes={"input": [5, None]})
    assert pinned(torch.randn(5, 3)).shape == (5, 2)
    with pytest.raises(castiron.InputError, match="declared to be 5"):
        pinned(torch.randn(2, 3))


def test_arguments_bind_by_name_and_other_constants_export_again():
    class Scaled(nn.Module):
        def forward(self, x, bias=None, *, gain=1.5, mode="plain"):
            y = x * gain if bias is None else x * gain + bias
            return y.relu() if mode == "relu" else y

    model, x, bias = Scaled().eval(), torch.randn(2, 3), torch.randn(3)
    engine = castiron.compile(model, {"bias": bias, "x": x}, device="cpu")
    assert [port.name for port in engine.inputs] == ["x", "bias"]
    assert_same(engine(x, bias), model(x, bias))
    assert engine.report.compilations == 1
    for options in [{}, {"gain": 3.0}, {"gain": 4.0, "mode": "relu"}, {"bias": None}]:
        assert_same(engine(x, **options), model(x, **options))
    with pytest.raises(castiron.InputError, match=r"the model itself fails.*colour"):
        engine(x, colour=1)


def test_the_order_of_a_dict_counts_where_the_model_uses_it():
    a, b = torch.randn(2), torch.randn(3)
    check(lambda feed: torch.cat(list(feed.values())), [({"a": a, "b": b},), ({"b": b, "a": a},)])


def test_results_keep_their_classes_and_numbers_also_in_a_file():
    model = as_module(lambda x: (Pair(*x.aminmax()), x.max(0), Summary(x.sum(), x.shape[0], "sum"), None))
    engine = castiron.compile(model, rows(2)[0], device="cpu")
    x = torch.randn(5, 3)
    for found in (engine, pickle.loads(pickle.dumps(engine))):
        pair, largest, summary, nothing = found(x)
        assert_same((pair, largest, nothing), (Pair(*x.aminmax()), x.max(0), None))
        assert (type(summary), summary.rows, summary.label) == (Summary, 5, "sum")
        assert type(summary.rows) is int


def test_run_takes_and_gives_flat_names_of_any_kind():
    model = as_module(lambda feed: {"sum": feed["a"] + feed["b"], "parts": [feed["a"] * 2]})
    engine = castiron.compile(model, ({"a": torch.ones(2), "b": torch.ones(2)},), device="cpu")
    buffer = np.empty(3, np.float32)
    results = engine.run({"args_0.a": np.arange(3, dtype="f4"), "args_0.b": [1, 1, 1]}, out={"sum": buffer})
    assert list(results) == ["sum", "parts.0"]
    assert results["sum"] is buffer
    assert (buffer.tolist(), results["parts.0"].tolist()) == ([1, 2, 3], [0, 2, 4])
    engine.prepare({"args_0.a": [7], "args_0.b": [7]})


def test_outputs_chooses_an_intermediate_value():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU()).eval()
    engine = castiron.compile(model, rows(2)[0], outputs=["linear"], device="cpu")
    check_calls(engine, model[0], rows(4))


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_mutated_inputs_and_buffers_are_written(device):
    model = Counter().eval().to(place_of(device))
    twin = copy.deepcopy(model)
    engine = castiron.compile(model, moved(rows(2)[0], device), device=device, fallback=False)
    check_calls(engine, twin, rows(2, 5, 1), device)
    assert not model.total.any()
    check_calls(castiron.load(engine.to_bytes(), device=device), twin, rows(4, 3), device)
    x = moved(torch.ones(3), device)
    with pytest.raises(castiron.InputError, match="shares memory"):
        castiron.compile(as_module(lambda a, b: a.add_(1) + b), (x, x + 1), device=device)(x, x[:])


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_container_that_the_model_changes_is_changed(device):
    def remember(x, cache):
        cache["seen"] = torch.cat([cache["seen"], x])
        cache["sums"][0][:] = [x.sum(0), cache["first"]]
        return x * 2

    def fresh():
        return moved(
            {"first": torch.ones(3), "seen": torch.ones(2, 3), "sums": ([torch.ones(3)] * 2,)}, device
        )

    calls = moved(rows(2, 5, 3), device)
    compiled = castiron.compile(as_module(remember), (*calls[0], fresh()), device=device, fallback=False)
    for engine in (compiled, castiron.load(compiled.to_bytes(), device=device)):
        ours, theirs = fresh(), fresh()
        inner = ours["sums"][0]
        for (x,) in calls:
            assert_same((engine(x, ours), ours, inner), (remember(x, theirs), theirs, theirs["sums"][0]))


def test_gradients_and_training_mode_are_pointed_out():
    with pytest.warns(UserWarning, match="training mode"):
        engine = castiron.compile(nn.Linear(3, 2), rows(2)[0], device="cpu")
    x = torch.randn(2, 3, requires_grad=True)
    with pytest.raises(castiron.InputError, match="'input' requires a gradient"):
        engine(x)
    with torch.inference_mode():
        assert engine(x).shape == (2, 2)


def test_wrong_calls_are_input_errors():
    model = nn.Embedding(5, 2).eval()
    with pytest.raises(castiron.InputError, match="needs example_inputs"):
        castiron.compile(model)
    engine = castiron.compile(model, torch.tensor([1, 2]), device="cpu")
    for bad, message in [([1, 5], "out of range"), ([-1, 0], "out of range"), ([0.5, 1], "itself fails")]:
        with pytest.raises(castiron.InputError, match=message):
            engine(torch.tensor(bad))
    with pytest.raises(castiron.InputError, match="by position"):
        engine(torch.tensor([1]), 2)


@pytest.mark.parametrize("how", ["script", "trace", "file"])
def test_torchscript(how, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    ).eval()
    calls = [(torch.randn(n, 2, size, 7),) for n, size in [(1, 5), (3, 8)]]
    script = torch.jit.trace(model, calls[0]) if how == "trace" else torch.jit.script(model)
    script.save(tmp_path / "model")
    given = (tmp_path / "model",) if how == "file" else (script, calls[0])
    engine = castiron.compile(*given, device="cpu", fallback=False)
    check_calls(engine, model, calls)
    assert engine.report.compilations == 1


def test_threads_may_each_need_another_export():
    engine = castiron.compile(Branching().eval(), rows(4)[0], device="cpu")
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: engine(torch.ones(n, 3))}))
        for n in range(3, 9)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(dict(sorted(results.items())), {n: Branching()(torch.ones(n, 3)) for n in range(3, 9)})
    assert engine.report.compilations == 2


def test_a_saved_engine_runs_without_pytorch(tmp_path):
    model = as_module(lambda x: Pair(x.min(), {"rows": x.shape[0]}))
    castiron.compile(model, rows(2)[0], device="cpu").save(tmp_path / "model.iron")
    code = (
        "import sys, castiron; low, high = castiron.load(sys.argv[1], device='cpu')([[3., 2., 4.]] * 5);"
        "print(low, high, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.iron"], text=True)
    assert printed == "2.0 {'rows': 5} False\n"


@pytest.mark.parametrize("spelling", ["one by one", "together", "by name", "collected"])
@pytest.mark.parametrize("count", [1, 2])
def test_dynamic_shapes_reach_starred_arguments(spelling, count):
    class Total(torch.nn.Module):
        def forward(self, start, *terms):
            return start + sum(term.sum(0) for term in terms)

    start, terms = torch.randn(3), [torch.randn(4, 3) for _ in range(count)]
    specs = ({0: torch.export.Dim.AUTO}, None)[:count]
    collected = torch.export.ShapesCollection()
    collected[terms[0]] = specs[0]
    given = {
        "one by one": (None, *specs),
        "together": (None, specs),
        "by name": {"start": None, "terms": specs},
        "collected": collected,
    }[spelling]
    engine = castiron.compile(Total().eval(), (start, *terms), dynamic_shapes=given, device="cpu")
    assert [isinstance(port.shape[0], str) for port in engine.inputs] == [False, True, False][: count + 1]
    terms[0] = torch.randn(7, 3)
    torch.testing.assert_close(engine(start, *terms), Total()(start, *terms))
