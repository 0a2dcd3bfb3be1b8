import pytest
import torch

import castiron
from devices import DEVICES, TUNED_DEVICES
from pytorch.cases import CASES
from pytorch.checking import check, check_calls, moved, place_of


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_one_exported_program_serves_every_input(name, device):
    module, calls, dynamic_shapes = CASES[name]()
    module = module.to(place_of(device))
    program = torch.export.export(module, moved(calls[0], device), dynamic_shapes=dynamic_shapes)
    check_calls(castiron.compile(program, device=device, fallback=False), module, calls, device)


@pytest.mark.parametrize("device", TUNED_DEVICES)
@pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "free"])
@pytest.mark.parametrize("name", CASES)
def test_a_module_is_exported_once(name, is_declared, device):
    module, calls, dynamic_shapes = CASES[name]()
    engine = check(module, calls, device, dynamic_shapes=dynamic_shapes if is_declared else None)
    assert len({program for _, program in engine._programs}) == 1
