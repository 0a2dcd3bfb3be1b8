"""Looks for cliffs: times single PyTorch ops on a GPU beside eager, with every size left free.

Eager is no peer at its best, but a row far under 1x is an op to mend. TF32 is off on both sides.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

import castiron
from gpu import milliseconds
from measuring import checked_error, medians_in_turns, print_markdown


def floats(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda")


def halves(*shape: int) -> torch.Tensor:
    return floats(*shape).half()


def indices(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(0, limit, shape, device="cuda")


# Each makes a function or a module, and its inputs.
CASES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "stft": lambda: (
        lambda x, w: torch.stft(x, 400, 160, window=w, return_complex=True).abs(),
        floats(32, 160000),
        floats(400),
    ),
    "long_stft": lambda: (
        lambda x, w: torch.stft(x, 2048, 512, window=w, return_complex=True).abs(),
        floats(32, 441000),
        floats(2048),
    ),
    "real_fft_2d": lambda: (lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 2), floats(16, 32, 128, 128)),
    "fft_convolution": lambda: (
        lambda x, k: torch.fft.irfft(torch.fft.rfft(x, 8192) * torch.fft.rfft(k, 8192))[..., :4096],
        floats(4, 768, 4096),
        floats(768, 4096),
    ),
    "fourier_mixing": lambda: (lambda x: torch.fft.fft2(x).real, floats(16, 512, 768)),
    "grid_sample": lambda: (
        lambda x, g: F.grid_sample(x, g.tanh(), align_corners=False),
        floats(8, 64, 128, 128),
        floats(8, 128, 128, 2),
    ),
    "grid_sample_3d": lambda: (
        lambda x, g: F.grid_sample(x, g.tanh(), align_corners=True),
        floats(2, 16, 64, 64, 64),
        floats(2, 64, 64, 64, 3),
    ),
    "bicubic": lambda: (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), halves(8, 32, 256, 256)),
    "antialiased_resize": lambda: (
        lambda x: F.interpolate(x, size=(224, 224), mode="bilinear", antialias=True),
        floats(16, 3, 1080, 1920),
    ),
    "trilinear": lambda: (
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        halves(2, 32, 48, 48, 48),
    ),
    "adaptive_average": lambda: (lambda x: F.adaptive_avg_pool2d(x, (7, 7)), halves(32, 256, 60, 60)),
    "adaptive_maximum": lambda: (lambda x: F.adaptive_max_pool2d(x, (6, 6)), halves(32, 256, 40, 40)),
    "unpool": lambda: (
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        halves(16, 64, 128, 128),
    ),
    "fold": lambda: (
        lambda x: F.fold(F.unfold(x, 3, padding=1) * 2, (128, 128), 3, padding=1),
        halves(8, 32, 128, 128),
    ),
    "pixel_shuffle": lambda: (lambda x: F.pixel_shuffle(x, 4), halves(8, 768, 64, 64)),
    "reflecting_pad": lambda: (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), halves(8, 64, 256, 256)),
    "roll": lambda: (lambda x: x.roll((3, 3), (1, 2)), halves(64, 56, 56, 96)),
    "instance_norm": lambda: (lambda x: F.instance_norm(x), halves(4, 32, 512, 512)),
    "local_response_norm": lambda: (lambda x: F.local_response_norm(x, 5), halves(64, 96, 55, 55)),
    "softmax_of_channels": lambda: (lambda x: x.softmax(1), halves(8, 150, 128, 128)),
    "argmax_of_channels": lambda: (lambda x: x.argmax(1), halves(8, 150, 128, 128)),
    "argmax_of_rows": lambda: (lambda x: x.argmax(-1), halves(4, 256000)),
    "log_softmax": lambda: (lambda x: x.log_softmax(-1), halves(2048, 50257)),
    "sum": lambda: (lambda x: x.sum(), floats(8192, 8192)),
    "deviation_of_columns": lambda: (lambda x: x.std(0), floats(200000, 64)),
    "cumsum_of_columns": lambda: (lambda x: x.cumsum(0), floats(100000, 32)),
    "cumprod": lambda: (lambda x: x.sigmoid().cumprod(-1), floats(65536, 192)),
    "cummax": lambda: (lambda x: x.cummax(-1)[0], floats(512, 8192)),
    "logcumsumexp": lambda: (lambda x: x.logcumsumexp(-1), floats(512, 4096)),
    "median": lambda: (lambda x: x.median(-1)[0], floats(4096, 1001)),
    "sort_short_rows": lambda: (lambda x: x.sort(-1)[0], floats(65536, 128)),
    "sort": lambda: (lambda x: x.sort()[0], floats(4000000)),
    "nearest_neighbours": lambda: (
        lambda x: torch.cdist(x, x).topk(20, largest=False)[0],
        floats(16, 2048, 3),
    ),
    "manhattan_distances": lambda: (
        lambda x, y: torch.cdist(x, y, p=1),
        floats(2048, 128),
        floats(2048, 128),
    ),
    "searchsorted": lambda: (
        lambda s, x: torch.searchsorted(s.abs().cumsum(-1), x.abs() * 30),
        floats(16384, 64),
        floats(16384, 128),
    ),
    "bucketize": lambda: (lambda x, b: torch.bucketize(x, b), floats(4000000), floats(255).sort()[0]),
    "one_hot": lambda: (lambda i: F.one_hot(i, 1000).half(), indices(1000, 32768)),
    "histogram": lambda: (lambda x: torch.histc(x, 256, -3, 3), floats(8000000)),
    "scatter_maximum": lambda: (
        lambda x, i: x.new_zeros(20000, 64).scatter_reduce(0, i[:, None].expand(-1, 64), x, "amax"),
        floats(500000, 64),
        indices(20000, 500000),
    ),
    "index_add_of_scalars": lambda: (
        lambda x, i: x.new_zeros(100000).index_add(0, i, x),
        floats(4000000),
        indices(100000, 4000000),
    ),
    "index_copy": lambda: (
        lambda y, x, i: y.index_copy(0, i, x),
        halves(200000, 64),
        halves(30000, 64),
        torch.randperm(200000, device="cuda")[:30000],
    ),
    "gather": lambda: (lambda x, i: x.gather(2, i), halves(16, 128, 8192), indices(8192, 16, 128, 4096)),
    "tiny_matmuls": lambda: (lambda a, b: a @ b, floats(500000, 3, 3), floats(500000, 3, 3)),
    "small_matmuls": lambda: (lambda a, b: a @ b, halves(20000, 27, 64), halves(20000, 64, 27)),
    "inverse": lambda: (
        lambda a: torch.linalg.inv_ex(a + 5 * torch.eye(4, device="cuda"))[0],
        floats(100000, 4, 4),
    ),
    "outer_product_sum": lambda: (
        lambda a, b: torch.einsum("bsic,bsjd->bijcd", a, b),
        halves(1, 128, 256, 32),
        halves(1, 128, 256, 32),
    ),
    "triangle_product": lambda: (
        lambda a, b: torch.einsum("ikc,jkc->ijc", a, b),
        halves(384, 384, 128),
        halves(384, 384, 128),
    ),
    "tall_matmul": lambda: (lambda a, b: a.T @ b, halves(1000000, 32), halves(1000000, 32)),
    "double_matmul": lambda: (lambda a, b: a @ b, floats(2048, 2048).double(), floats(2048, 2048).double()),
    "depthwise_1d": lambda: (nn.Conv1d(2048, 2048, 4, groups=2048, padding=3).half(), halves(8, 2048, 2048)),
    "large_depthwise": lambda: (
        nn.Conv2d(128, 128, 31, groups=128, padding=15).half(),
        halves(16, 128, 56, 56),
    ),
    "depthwise_3d": lambda: (nn.Conv3d(96, 96, 3, groups=96, padding=1).half(), halves(4, 96, 16, 56, 56)),
    "audio_filter": lambda: (nn.Conv1d(1, 1, 513), floats(16, 1, 480000)),
    "transposed_1d": lambda: (nn.ConvTranspose1d(256, 128, 16, 8, 4).half(), halves(8, 256, 2048)),
    "transposed_depthwise": lambda: (
        nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64).half(),
        halves(8, 64, 128, 128),
    ),
    "dilated_1d": lambda: (nn.Conv1d(64, 64, 3, dilation=512, padding=512).half(), halves(8, 64, 65536)),
    "deformable": lambda: (
        lambda x, o, w: ops.deform_conv2d(x, o, w, padding=1),
        floats(4, 128, 64, 64),
        floats(4, 18, 64, 64),
        floats(128, 128, 3, 3),
    ),
    "gru": lambda: (nn.GRU(256, 256, 2, bidirectional=True).half(), halves(200, 64, 256)),
    "tril": lambda: (lambda x: x.tril(), halves(64, 1024, 1024)),
    "repeat": lambda: (lambda x: x.repeat(1, 4, 3), halves(64, 512, 250)),
    "repeat_interleave": lambda: (lambda x: x.repeat_interleave(3, -1), halves(4096, 4096)),
    "bytes_to_planes": lambda: (
        lambda x: x.permute(0, 3, 1, 2).half() / 255,
        indices(255, 32, 720, 1280, 3).byte(),
    ),
    "transposed_norm": lambda: (
        lambda x: F.layer_norm(x.transpose(1, 2), (512,)).transpose(1, 2) + x,
        halves(64, 512, 784),
    ),
    "box_iou": lambda: (
        lambda a, b: ops.box_iou(a, b),
        floats(4000, 4).abs().cumsum(1),
        floats(4000, 4).abs().cumsum(1),
    ),
    "kron": lambda: (lambda a, b: torch.kron(a, b), floats(128, 128), floats(32, 32)),
    "cosine_similarity": lambda: (
        lambda a, b: F.cosine_similarity(a[:, None], b[None], dim=-1),
        halves(512, 256),
        halves(1024, 256),
    ),
    "cross_entropy": lambda: (lambda x, t: F.cross_entropy(x, t), floats(4096, 32000), indices(32000, 4096)),
}


class FirstResult(nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.function(*inputs)
        return result[0] if isinstance(result, tuple) else result


@torch.no_grad()
def measure(name: str, rounds: int) -> tuple[float, dict[str, str]]:
    """The speed-up, and the table's row."""
    function, *inputs = CASES[name]()
    module = FirstResult(function).cuda().eval()
    engine = castiron.compile(module, tuple(inputs), fallback=False)
    error = checked_error(engine(*inputs), module(*inputs), 2e-3, name)
    timers = [partial(milliseconds, partial(run, *inputs), 4) for run in (engine, module)]
    ours, eager = medians_in_turns(timers, rounds)
    return eager / ours, {
        "Case": name,
        "Castiron, ms": f"{ours:.3f}",
        "Eager, ms": f"{eager:.3f}",
        "Speed-up": f"{eager / ours:.2f}x",
        "Error": f"{error:.1e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    speed_ups, lines = zip(
        *sorted((measure(name, arguments.rounds) for name in arguments.cases), key=lambda row: row[0]),
        strict=True,
    )
    print_markdown(
        [
            *lines,
            {"Case": "**geometric mean**", "Speed-up": f"**{statistics.geometric_mean(speed_ups):.2f}x**"},
        ]
    )


if __name__ == "__main__":
    main()
