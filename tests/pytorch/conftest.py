import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def exact_and_repeatable():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


# Or pytest would listen to it, and PyTorch would describe every step of every trace.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").disabled = True
