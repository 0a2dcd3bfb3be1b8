"""torch.compile(backend="castiron")."""

import copy
import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch
import torch._inductor.config
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef

import castiron
from castiron._frontends.torch import backend
from tests.pytorch.checking import assert_same, check_calls, place_of
from tests.support.devices import TUNED_DEVICES, needs_gpu

STRICT = {"backend": "castiron", "options": {"fallback": False}}
FROZEN = {"backend": "castiron", "options": {"fallback": False, "freeze": True}}


@pytest.fixture
def graphs(monkeypatch):
    """Those that Dynamo hands over."""
    seen, make = [], backend.CompiledGraph

    def noting(*args):
        seen.append(make(*args))
        return seen[-1]

    torch.compiler.reset()
    monkeypatch.setattr(backend, "CompiledGraph", noting)
    return seen


def compilations(graphs):
    return sum(engine.report.compilations for graph in graphs for engine in graph.engines)


def layers():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.BatchNorm1d(5)).eval()


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("freeze", [False, True])
def test_sizes_stay_free(freeze, dynamic, device, graphs):
    model = layers().to(place_of(device))
    compiled = torch.compile(model, dynamic=dynamic, **(FROZEN if freeze else STRICT))
    check_calls(compiled, model, [(torch.randn(n, 4),) for n in (2, 3, 6, 9)], device, rtol=1e-4, atol=1e-5)
    assert compilations(graphs) == (1 if dynamic else 2)
    assert len(graphs[-1].engines[0].inputs) == (1 if freeze else 9)


CHANGES = {
    "in_place": lambda model: model[0].weight.mul_(-2),
    "through_data": lambda model: model[0].weight.data.normal_(),
    "new_data": lambda model: setattr(model[0].bias, "data", torch.randn_like(model[0].bias)),
    "new_parameter": lambda model: setattr(model[0], "bias", nn.Parameter(torch.randn_like(model[0].bias))),
    "state_dict": lambda model: model.load_state_dict(layers().state_dict()),
    "buffer": lambda model: model[2].running_mean.add_(1),
}


@torch.no_grad()
@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_changed_parameter_is_read_with_nothing_compiled(device, graphs):
    model, x = layers().to(device), torch.randn(3, 4, device=device)
    compiled = torch.compile(model, **STRICT)
    for change in CHANGES.values():
        before = compiled(x)
        change(model)
        assert not torch.allclose(before, model(x))
        assert_same(compiled(x), model(x), rtol=1e-4, atol=1e-5)
    assert compilations(graphs) == 1


@torch.no_grad()
@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_write_that_pytorch_does_not_count_is_seen(device, graphs):
    model = nn.Sequential(nn.Embedding(5000, 64), nn.Linear(64, 2)).eval().to(device)
    compiled, ids = torch.compile(model, **STRICT), torch.tensor([700, 701], device=device)
    optimiser = torch.optim.Adam(model[0].parameters(), lr=0.5, fused=True)
    for _ in range(3):
        compiled(ids)
    with torch.enable_grad():
        model(ids).sum().backward()
    optimiser.step()
    assert_same(compiled(ids), model(ids), rtol=1e-4, atol=1e-4)
    model[0].weight.data[700] = 1
    assert_same(compiled(ids), model(ids), rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_filters_are_read_in_any_layout(layout, device, graphs):
    convolutions = [
        nn.Conv2d(3, 32, 3, 2),
        nn.BatchNorm2d(32),
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 24, 3),
    ]
    model = nn.Sequential(*convolutions).eval().to(device, memory_format=layout)
    compiled, x = (
        torch.compile(model, **STRICT),
        torch.randn(2, 3, 31, 31, device=device).to(memory_format=layout),
    )
    for convolution in convolutions:
        convolution.weight.data.mul_(-1.5)
        assert_same(compiled(x), model(x), rtol=1e-4, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("by_inductor", [False, True])
def test_frozen_weights_are_constants_but_a_written_buffer_is_not(by_inductor, graphs):
    class Counting(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.calls.add_(1)

    model, x = Counting(4, 5).eval(), torch.randn(3, 4)
    model.register_buffer("calls", torch.zeros(()))
    before = copy.deepcopy(model)
    with torch._inductor.config.patch(freezing=by_inductor):
        compiled = torch.compile(model, **(STRICT if by_inductor else FROZEN))
        for _ in range(3):
            assert_same(compiled(x), before(x), rtol=1e-4, atol=1e-5)
            model.weight.zero_()
    assert model.calls == 3


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("options", [STRICT, FROZEN])
def test_a_backward_pass_raises_and_never_drops_a_gradient(options, device, graphs):
    trunk, head = nn.Linear(8, 8, device=device).eval(), nn.Linear(8, 1, device=device)
    x = torch.randn(2, 8, device=device)
    compiled = torch.compile(trunk, **options)
    assert_same(compiled(x), trunk(x), rtol=1e-4, atol=1e-5)
    with pytest.raises(castiron.UnsupportedError, match="computes no gradients"):
        head(compiled(x)).sum().backward()
    trunk.requires_grad_(False)
    head(compiled(x)).sum().backward()
    assert head.weight.grad is not None


def test_a_tangent_is_not_dropped(graphs):
    compiled, x = torch.compile(lambda x: x * 2, backend="castiron"), torch.ones(2)
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(UserWarning, match="forward-mode"):
        assert_same(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * 2)


@pytest.mark.filterwarnings("ignore:Castiron leaves")
@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_a_size_that_depends_on_data_may_be_one(device, graphs):
    def positive(x):
        return x[(x > 0).nonzero().squeeze()] * 2

    calls = [(torch.tensor(x),) for x in ([1.0, 2, -1], [1.0, -2, -1])]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check_calls(torch.compile(positive, backend="castiron"), positive, calls, device)


def test_a_write_to_a_tensor_with_a_gradient_is_left_to_pytorch(graphs):
    leaf = torch.ones(3, requires_grad=True)
    x = leaf * 2
    with pytest.warns(UserWarning, match="requires a gradient"):
        torch.compile(lambda x: x.mul_(5).sum(), backend="castiron")(x)
    x.sum().backward()
    assert leaf.grad.tolist() == [10] * 3


@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_results_are_tensors_even_with_none_among_the_inputs(device, graphs):
    def triangle(n):
        return torch.full((n, n), 1.0, device=device).triu(1)

    check_calls(torch.compile(triangle, **STRICT), triangle, [(3,), (4,), (5,)], device)


@pytest.mark.parametrize(("options", "count"), [(STRICT, 1), (FROZEN, 2)])
def test_equal_layers_share_a_graph_and_keep_their_own_weights(options, count, graphs):
    models = [layers(), layers()]
    compiled = [torch.compile(model, **options) for model in models]
    for _ in range(2):
        engines = [engine for graph in graphs for engine in graph.engines]
        for ours, model in zip(compiled, models, strict=True):
            check_calls(ours, model, [(torch.randn(3, 4),)], rtol=1e-4, atol=1e-5)
    assert engines == graphs[0].engines
    assert len(engines) == count


def test_numbers_that_change_do_not_compile_each_time(graphs):
    def function(x, count, scale):
        return x[:count] * scale + count

    compiled = torch.compile(function, **STRICT)
    for step in range(2, 8):
        if step == 5:
            engines = {engine: engine.report.compilations for graph in graphs for engine in graph.engines}
        check_calls(compiled, function, [(torch.randn(9), step, step / 3)])
    assert engines == {engine: engine.report.compilations for graph in graphs for engine in graph.engines}


def test_views_and_mutations_outlast_a_graph_break(graphs):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            y = x.add_(self.calls) * 2
            row, column = x[0], y.t()[1]
            torch._dynamo.graph_break()
            row.zero_()
            column.fill_(7)
            return y + 1

    model = Stateful()
    compiled = torch.compile(copy.deepcopy(model), backend="castiron")
    with pytest.warns(UserWarning, match="shares memory"):
        check_calls(compiled, model, [(torch.randn(3, 2),)] * 4)


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_have_eagers_strides(dynamic, device, graphs):
    def function(x):
        return x.permute(2, 0, 1) * 2, (x + 1)[:, ::2], (x.mT - 1)[1:], x.sum(0).expand(2, -1, -1)

    compiled = torch.compile(function, dynamic=dynamic, **STRICT)
    for shape in [(3, 4, 5), (6, 7, 3)]:
        x = torch.randn(shape, device=device)
        assert_same(compiled(x), function(x), check_stride=True)


@torch.no_grad()
@pytest.mark.parametrize("device", TUNED_DEVICES)
def test_no_second_tensor_of_a_parameters_size_is_made(device, graphs, monkeypatch):
    model, export, addresses = nn.Linear(701, 703, device=device).eval(), torch.export.export, set()

    def look():
        tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and not x.is_meta]
        addresses.update(x.data_ptr() for x in tensors if x.numel() == model.weight.numel())

    gc.collect()
    monkeypatch.setattr(torch.export, "export", lambda *args, **kwargs: look() or export(*args, **kwargs))
    check_calls(torch.compile(model, **STRICT), model, [(torch.randn(2, 701),)], device, rtol=1e-4, atol=1e-4)
    look()
    assert addresses == {model.weight.data_ptr()}
    old = StorageWeakRef(model.weight.untyped_storage())
    model.weight.data = model.weight.data.clone()
    gc.collect()
    assert old.expired(), "the engine keeps the memory that the parameter had when it was compiled"


def test_an_unknown_option_is_an_error(graphs):
    with pytest.raises(Exception, match="has no option 'precison'"):
        torch.compile(layers(), backend="castiron", options={"precison": "fp16"})(torch.randn(2, 4))


def check_generation(model, prompts, graphs):
    def generate(length, count):
        ids = prompts[:, :length]
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)

    requests = [(5, 6), (7, 6), (4, 20), (9, 30)]
    expected = [generate(*request) for request in requests]
    model.forward = torch.compile(model.forward, **STRICT)
    counts = []
    for request, tokens in zip(requests, expected, strict=True):
        assert_same(generate(*request), tokens)
        counts.append(compilations(graphs))
    print("compilations after each request:", counts)
    assert 0 < counts[1] == counts[3] <= 4


def test_generate_on_a_small_model(graphs):
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=99, bos_token_id=1, eos_token_id=2, initializer_range=0.3
    )
    check_generation(transformers.GPT2LMHeadModel(config).eval(), torch.randint(3, 99, (1, 9)), graphs)


def held_by_generate(model):
    """The bytes that stay allocated once it has been compiled for a prompt and for further tokens."""

    def allocated():
        gc.collect()
        if model.device.type == "cuda":
            torch.cuda.empty_cache()
            return -torch.cuda.mem_get_info()[0]
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    ids = torch.randint(3, 99, (1, 5), device=model.device)
    options = {"input_ids": ids, "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = model.generate(**options)
    before, model.forward = allocated(), torch.compile(model.forward, **STRICT)
    assert_same(model.generate(**options), expected)
    return allocated() - before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_gpu, pytest.mark.large])])
def test_generate_holds_no_second_copy_of_the_weights(device, graphs):
    def llama(width):
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=1,
            num_attention_heads=8,
            vocab_size=99,
        )
        with torch.device(device):
            return transformers.LlamaForCausalLM(config).eval()

    held_by_generate(llama(64))  # which loads what any model needs
    model = llama(2560)
    assert held_by_generate(model) < sum(x.nbytes for x in model.parameters()) / 4


@pytest.mark.models
def test_generate_on_distilgpt2(graphs):
    name = "distilbert/distilgpt2"
    text = "The history of compilers begins with a simple question about how"
    prompts = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    check_generation(transformers.AutoModelForCausalLM.from_pretrained(name), prompts, graphs)
