"""Serves a model with Ray Serve: run `python ray_serve.py MODEL`, then POST its inputs by name, as JSON.

Requests that arrive together and differ only in their first axis run as one batch, if the model's rows
cannot affect each other.
"""

import collections
import sys
from typing import Any

import numpy as np
import ray
from ray import serve
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse

import castiron

Arrays = dict[str, np.ndarray]


def run_together(engine: castiron.Engine, feeds: list[Arrays]) -> list[Arrays | castiron.InputError]:
    """If the batch fails, or its outputs do not have its rows, each request runs alone."""
    if len(feeds) == 1:
        try:
            return [engine.run(feeds[0])]
        except castiron.InputError as error:
            return [error]
    ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])
    (whole,) = run_together(
        engine, [{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}]
    )
    if isinstance(whole, castiron.InputError) or any(
        array.shape[:1] != (ends[-1],) for array in whole.values()
    ):
        return [result for feed in feeds for result in run_together(engine, [feed])]
    parts = {name: np.split(array, ends[:-1]) for name, array in whole.items()}
    return [{name: parts[name][position] for name in whole} for position in range(len(feeds))]


def run_batch(engine: castiron.Engine, feeds: list[Arrays]) -> list[Arrays | castiron.InputError]:
    groups = collections.defaultdict(list)
    for position, feed in enumerate(feeds):
        rows = {array.shape[:1] for array in feed.values()}
        likeness = frozenset((name, array.dtype, array.shape[1:]) for name, array in feed.items())
        groups[likeness if len(rows) == 1 and rows != {()} else position].append(position)
    results = {}
    for group in groups.values():
        results |= zip(group, run_together(engine, [feeds[position] for position in group]), strict=True)
    return [results[position] for position in range(len(feeds))]


@serve.deployment(num_replicas=2, max_ongoing_requests=64)
class Model:
    def __init__(self, engine: castiron.Engine, max_batch_size: int) -> None:
        self.engine = engine
        self.run.set_max_batch_size(max_batch_size)

    @serve.batch(batch_wait_timeout_s=0.002)
    async def run(self, feeds: list[Arrays]) -> list[Any]:
        # An engine releases the GIL, so the next batch gathers meanwhile.
        return await run_in_threadpool(run_batch, self.engine, feeds)

    async def __call__(self, request: Request) -> Any:
        try:
            feed = {name: np.asarray(value) for name, value in dict(await request.json()).items()}
        except (TypeError, ValueError) as error:
            return JSONResponse({"error": f"expected arrays by name: {error}"}, status_code=400)
        results = await self.run(feed)
        if isinstance(results, castiron.InputError):
            return JSONResponse({"error": str(results)}, status_code=400)
        return {name: array.tolist() for name, array in results.items()}


def application(path: str) -> serve.Application:
    engine = castiron.compile(path)
    gpus = 0.5 if ray.cluster_resources().get("GPU") else 0
    return Model.options(ray_actor_options={"num_gpus": gpus}).bind(
        engine, 32 if castiron.can_batch(engine) else 1
    )


if __name__ == "__main__":
    ray.init()
    serve.run(application(sys.argv[1]), blocking=True)
