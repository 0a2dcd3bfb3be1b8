"""An engine is the module as it was compiled. Neither it nor its exports touch the module or the process."""

import concurrent.futures
import copy
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import castiron
from tests.pytorch.checking import Fn, as_module, assert_same, check, check_calls, moved, place_of, rows
from tests.support.devices import TUNED_DEVICES

SCALE = 2.0


class ByBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.drop = nn.Linear(3, 3), nn.Linear(3, 2), nn.Dropout()
        self.settings, self.shift, self.lock = {"scale": 1.5}, torch.ones(3), None
        self.eval()

    def forward(self, x, head=False):
        y = self.drop(self.a(x)).view(len(x), -1) * self.settings["scale"] + self.shift  # len fixes the batch
        return self.b(y) if head else y


def by_batch(device):
    net = ByBatch().to(place_of(device))
    net.shift = net.shift.to(place_of(device))
    return net


CHANGES = {
    "mode": lambda net: net.train(),
    "setting": lambda net: net.settings.update(scale=3.0),
    "weights": lambda net: net.load_state_dict(ByBatch().state_dict()),
    "tensor_attribute": lambda net: net.shift.mul_(5),
    "layer": lambda net: setattr(net, "b", nn.Identity()),
    "hook": lambda net: net.a.register_forward_hook(lambda module, args, y: -y),
    "dtype": lambda net: net.double(),
}


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_module_reaches_no_export(change, device):
    net = by_batch(device)
    engine = castiron.compile(net, moved(rows(2)[0], device), device=device, fallback=False)
    before = copy.deepcopy(net)
    CHANGES[change](net)
    check_calls(engine, before, [(torch.randn(5, 3), True), *rows(2)], device)


@pytest.mark.parametrize("how", ["closure", "method_of_a_wrapper"])
def test_a_module_that_is_reached_through_a_function_is_copied_too(how):
    net = ByBatch()
    model = Fn(lambda _, x: net(x)) if how == "closure" else as_module(lambda x: net(x))
    engine, before = castiron.compile(model.eval(), rows(2)[0], device="cpu"), copy.deepcopy(net)
    net.train().settings["scale"] = 9.0
    check_calls(engine, before, rows(5))


def test_a_global_that_has_changed_is_not_mixed_in(monkeypatch):
    engine = check(lambda x: x.view(len(x), -1) * SCALE, rows(2))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(castiron.UnsupportedError, match="uses SCALE, which has changed"):
        engine(*rows(4)[0])


@pytest.mark.parametrize("changed", ["replaced", "written", "array", "items"])
def test_nor_is_anything_else_that_a_closure_reads(changed):
    replaced, written, array, items = torch.ones(3), torch.ones(3), np.ones(3, "f"), [1.0]
    engine = check(
        lambda x: x.view(len(x), -1) * replaced * written * torch.tensor(array) * sum(items), rows(2)
    )
    if changed == "replaced":
        replaced = replaced * 2
    else:
        {"written": written.neg_, "array": lambda: array.fill(2), "items": lambda: items.append(1)}[changed]()
    assert engine(torch.ones(2, 3)).eq(1).all()
    with pytest.raises(castiron.UnsupportedError, match=f"uses {changed}, which has changed"):
        engine(torch.ones(4, 3))


def test_a_later_hook_on_all_modules_is_not_mixed_in():
    net = ByBatch()
    engine = check(net, rows(2))
    with (
        nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2),
        pytest.raises(castiron.UnsupportedError, match="registered for all modules"),
    ):
        engine(*rows(4)[0])
    check_calls(engine, net, rows(4))


def test_the_engine_does_not_keep_the_module_alive():
    net = ByBatch()
    net.lock = threading.Lock()  # which deepcopy refuses
    engine, references = castiron.compile(net, rows(2)[0]), [weakref.ref(net), weakref.ref(net.a.weight)]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert engine(*rows(5)[0]).shape == (5, 3)


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_an_engine_can_be_its_modules_forward(device):
    net = by_batch(device)
    before = copy.deepcopy(net)
    net.forward = castiron.compile(net, moved(rows(2)[0], device), device=device)
    check_calls(net, before, rows(5), device)


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_the_module_serves_another_thread_while_its_engine_exports_again(device):
    net, (x,), done = by_batch(device), moved(rows(2)[0], device), threading.Event()
    engine, expected = castiron.compile(net, x, device=device), net(x)

    def serve():
        results = [net(x)]
        while not done.wait(0.002):
            results.append(net(x))
        return results

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            check_calls(engine, net, rows(3, 4, 5), device)
        finally:
            done.set()
    assert engine.report.compilations == 4
    assert all(type(y) is torch.Tensor and y.equal(expected) for y in served.result())


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.filterwarnings("ignore:Castiron compiles")
def test_a_module_that_caches_a_grid_still_works_afterwards(device):
    class Positions(nn.Module):
        grid = torch.zeros(0)

        def forward(self, x):
            if len(self.grid) != x.shape[0]:
                self.grid = torch.arange(x.shape[0], device=x.device)[:, None]
            return x + self.grid

    net = Positions().eval()
    engine = castiron.compile(net, moved(rows(2)[0], device), device=device)
    assert net.grid is Positions.grid and net.grid.shape == (0,)
    check_calls(engine, net, rows(2, 5, 2), device)


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_an_exported_program_is_a_snapshot_too(device):
    net = Fn(lambda m, x: x.digamma() * m.scale + m.calls.add_(1), scale=torch.rand(3), calls=torch.zeros(1))
    net, calls = net.to(place_of(device)), [(torch.rand(2, 3),)] * 2
    before = copy.deepcopy(net)
    with pytest.warns(UserWarning, match="digamma"):
        engine = castiron.compile(torch.export.export(net, moved(calls[0], device)), device=device)
    net.scale.zero_()
    check_calls(engine, before, calls, device)
    assert net.calls == 0


def test_other_threads_see_nothing_of_an_export():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    steps, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    seen = []

    @torch.no_grad()
    def look():
        libraries = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
        largest = type(max(torch.tensor(1), 2))
        results = net.a(steps[..., :3]), encoder(steps, src_key_padding_mask=padding), compiled(steps)
        seen.append((bool(torch.compiler.is_compiling()), libraries, largest, *results))

    @torch.library.custom_op("mylib::pause", mutates_args=())
    def pause(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    draws = []

    @pause.register_fake
    def _(x):
        thread = threading.Thread(target=lambda: (look(), draws.append(torch.rand(()).item())))
        thread.start()
        thread.join()
        return torch.empty_like(x)

    net = ByBatch()
    net.drop = Fn(lambda _, x: pause(x).sinc())
    look()
    with pytest.warns(UserWarning, match="mylib.pause"):
        castiron.compile(net, torch.ones(2, 3), device="cpu")
    assert len(seen) == len(draws) + 1 > 2, "both traces should have paused"
    for found in seen[1:]:
        assert_same(found, seen[0], rtol=0, atol=0)
    assert len({*draws, *torch.rand(len(draws)).tolist()}) == 2 * len(draws), "the generator was rewound"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm]
)
def test_weights_that_are_computed_before_each_call_compile_whole(wrap):
    net = wrap(nn.Linear(3, 2))
    net(*rows(2)[0])  # until a training call, the spectral norm is a random sum that may nearly cancel
    net.eval()
    check_calls(castiron.compile(net, rows(2)[0], device="cpu", fallback=False), net, rows(2, 5))


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_records_each_hidden_state_of_its_part_once(has_run):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, vocab_size=9
    )
    model = transformers.LlamaForCausalLM(config).eval()
    inputs = {"input_ids": torch.randint(9, (2, 5)), "output_hidden_states": True, "use_cache": False}
    with torch.no_grad():
        expected = (model if has_run else copy.deepcopy(model))(**inputs).hidden_states
        found = castiron.compile(model, inputs, device="cpu", fallback=False)(**inputs).hidden_states
    assert_same(found, expected)
