"""Compiles a small random model of every architecture in timm, torchvision and transformers, whole.

Each runs at two shapes against eager, in a process of its own. Outcomes are appended to a file, and a
later run goes on from there.
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
import zlib
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
from torch.utils import _pytree

import castiron
from castiron._runtime.errors import gist
from tests.sweep import language, vision

LIBRARIES = {
    "timm": vision.timm_models,
    "torchvision": vision.torchvision_models,
    "transformers": language.models,
}
OUTCOMES = ("passed", "refused", "wrong", "crashed", "timed out", "unstable", "not run")
TOLERANCE = 1e-3  # of a result's norm


def tensors_of(result):
    return [x.cpu() for x in _pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]


def difference(found, expected):
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return "the results' shapes or dtypes differ"
    for position, (x, y) in enumerate(zip(found, expected, strict=True)):
        if not y.is_floating_point():
            if not torch.equal(x, y):
                return f"result {position} differs"
            continue
        # Masks leave the largest floats in some results, and those would hide all the rest.
        is_plain = y.abs() < 1e30
        if not torch.allclose(x[~is_plain], y[~is_plain], equal_nan=True):
            return f"result {position} differs where it is not finite"
        error, norm = ((x - y)[is_plain].double().norm(), y[is_plain].double().norm())
        if not error <= TOLERANCE * norm:
            return f"result {position} is off by {error / norm:.1e} of its norm"
    return None


def instability(model, calls, expected):
    """How eager differs from itself in float64, as it does where rounding decides an order; or None."""

    def retyped(tree, dtype):
        return _pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree
        )

    with contextlib.suppress(RuntimeError):  # it may have no float64 form
        model.double()
        exact = [retyped(tensors_of(model(**retyped(call, torch.float64))), torch.float32) for call in calls]
        return next(filter(None, map(difference, expected, exact)), None)
    return None


@torch.no_grad()
def judge(build, device, report):
    """Reports the outcome as it would be if the process ended now, and again whenever that changes."""
    torch.manual_seed(0)
    try:
        model, calls = build()
        model = model.eval().to(device)
        calls = _pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), calls)
        expected = [tensors_of(model(**call)) for call in calls]
        if not expected[0] or difference(tensors_of(model(**calls[0])), expected[0]):
            return report("not run", "eager gives no tensor, or random ones")
    except Exception as error:
        return report("not run", gist(error))
    report("crashed", "")
    try:
        engine = castiron.compile(model, calls[0], device=device, fallback=False)
        found = [tensors_of(engine(**call)) for call in calls]
    except Exception as error:
        is_refusal = isinstance(error, castiron.Error) and not isinstance(error, castiron.InternalError)
        return report("refused" if is_refusal else "crashed", " ".join(str(error).split())[:500])
    wrong = next(filter(None, map(difference, found, expected)), None)
    report("wrong" if wrong else "passed", wrong or "")
    if wrong and (own := instability(model, calls, expected)):
        report("unstable", f"{wrong}, but in eager, against float64, {own}")


def work(build, arguments, pipe):
    # Processor time counts, so that a busy machine changes no outcome. The alarm ends a process that hangs.
    signal.setitimer(signal.ITIMER_PROF, arguments.timeout)
    signal.alarm(30 * arguments.timeout)
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(max(os.cpu_count() // arguments.jobs, 1))
    torch.backends.cudnn.allow_tf32 = False
    judge(build, arguments.device, lambda *outcome: pipe.send(outcome))


def warm_up(device):
    """Each process would otherwise spend seconds on importing export, and on collecting what it inherits."""
    torch.set_num_threads(1)
    # An export may start CUDA, which a forked process then cannot use.
    if device == "cpu":
        castiron.compile(torch.nn.Linear(2, 2).eval(), (torch.ones(2, 2),), device="cpu", threads=1)
    gc.freeze()


def run_all(builders, arguments):
    """Yields each record as it comes. They are shuffled, so that a run that is cut short is a fair sample."""
    warm_up(arguments.device)
    order = sorted(builders.items(), key=lambda item: zlib.crc32(item[0].encode()))
    context, waiting = multiprocessing.get_context("fork"), collections.deque(order)
    running: dict[Connection, tuple] = {}
    while waiting or running:
        while waiting and len(running) < arguments.jobs:
            (name, build), (ours, theirs) = waiting.popleft(), context.Pipe(duplex=False)
            process = context.Process(target=work, args=(build, arguments, theirs), daemon=True)
            process.start()
            theirs.close()
            running[ours] = process, time.monotonic(), {"name": name, "outcome": "not run", "why": ""}
        for pipe in wait(running):
            process, start, record = running[pipe]
            try:
                record["outcome"], record["why"] = pipe.recv()
            except EOFError:
                process.join()
                del running[pipe]
                if process.exitcode and not record["why"]:
                    record["why"] = f"its process ended with status {process.exitcode}"
                if -process.exitcode in (signal.SIGPROF, signal.SIGALRM) and record["outcome"] == "crashed":
                    record["outcome"] = "timed out"
                yield record | {"seconds": round(time.monotonic() - start)}


def print_table(records):
    """Gives whether at least 90% of those that eager runs have passed, and none is wrong."""
    counts = collections.defaultdict(collections.Counter)
    for record in records:
        counts[record["name"].partition("/")[0]][record["outcome"]] += 1
    counts["all"] = sum(counts.values(), collections.Counter())
    print("\n| Library | Eager runs | Whole | Refused | Wrong | Crashed | Timed out ", end="")
    print("| Eager is unstable | Eager does not run |")
    print("|---" * 9 + "|")
    for library, own in counts.items():
        ran = own.total() - own["not run"]
        others = " | ".join(str(own[outcome]) for outcome in OUTCOMES[1:])
        print(f"| {library} | {ran} | {own['passed']} ({own['passed'] / max(ran, 1):.0%}) | {others} |")
    total = counts["all"]
    return not total["wrong"] and total["passed"] >= 0.9 * max(total.total() - total["not run"], 1)


def main():
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone on the hub
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU does not start CUDA
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument(
        "--match", default=".*", help="a regular expression for a whole name, such as timm/resnet"
    )
    parser.add_argument(
        "--results", type=Path, default=Path("build/sweep.jsonl"), help="delete it to start again"
    )
    parser.add_argument("--retry", action="store_true", help="run again those that have not passed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--timeout", type=int, default=900, help="seconds of processor time for each architecture"
    )
    arguments = parser.parse_args()
    builders = {
        f"{library}/{name}": build
        for library in arguments.libraries
        for name, build in sorted(LIBRARIES[library]().items())
        if re.fullmatch(arguments.match, f"{library}/{name}")
    }
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with arguments.results.open("a+") as file:
        file.seek(0)
        known = {record["name"]: record for record in map(json.loads, file)}
        done = {
            name for name, record in known.items() if record["outcome"] == "passed" or not arguments.retry
        }
        for record in run_all(
            {name: build for name, build in builders.items() if name not in done}, arguments
        ):
            known[record["name"]] = record
            print(json.dumps(record), file=file, flush=True)
            print("{outcome}: {name} ({seconds} s) {why}".format(**record), flush=True)
    sys.exit(not print_table(known[name] for name in builders))


if __name__ == "__main__":
    main()
