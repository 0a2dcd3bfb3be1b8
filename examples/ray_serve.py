"""Serves a model with Ray Serve: run `python ray_serve.py MODEL`, then POST its inputs by name, as JSON."""

import sys
from typing import Any

import ray
from ray import serve
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse

import castiron


@serve.deployment(num_replicas=2)
class Model:
    def __init__(self, engine: castiron.Engine) -> None:
        self.engine = engine

    async def __call__(self, request: Request) -> Any:
        try:
            # An engine releases the GIL, and may be called from many threads.
            results = await run_in_threadpool(self.engine.run, await request.json())
        except (castiron.InputError, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)
        return {name: array.tolist() for name, array in results.items()}


def application(path: str) -> serve.Application:
    gpus = 0.5 if ray.cluster_resources().get("GPU") else 0
    return Model.options(ray_actor_options={"num_gpus": gpus}).bind(castiron.compile(path))


if __name__ == "__main__":
    ray.init()
    serve.run(application(sys.argv[1]), blocking=True)
