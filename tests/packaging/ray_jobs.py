"""`python ray_jobs.py JOB FOLDER` runs an example on a local Ray. Start it only through test_ray.py."""

import json
import os
import signal
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import ray
import ray_batch
from tokenizers import Tokenizer

import castiron


class Mortal(ray_batch.Embedder):
    """The first worker to meet the middle row is killed with its batch half done."""

    def __call__(self, batch):
        result = super().__call__(batch)
        folder = Path(os.environ["HOME"])
        (folder / f"worker {os.getpid()}").touch()
        if 100 in batch["row"] and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def batch(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    parts = castiron.compile(folder / "model.onnx", device="cpu"), tokenizer
    rows = [{"row": row, "text": f"Pan {row} is " + "very " * (row % 9) + "hot."} for row in range(200)]
    alone = np.concatenate([ray_batch.Embedder(*parts)({"text": [row["text"]]})["embedding"] for row in rows])
    for embedder in (ray_batch.Embedder, Mortal):
        dataset = ray.data.from_items(rows, override_num_blocks=12)
        found = sorted(
            ray_batch.embed(dataset, *parts, embedder=embedder).take_all(), key=lambda row: row["row"]
        )
        assert [row["row"] for row in found] == list(range(200))
        np.testing.assert_allclose([row["embedding"] for row in found], alone, atol=1e-6)
    assert (folder / "killed").exists() and len(list(folder.glob("worker *"))) >= 2


def serve(folder):
    import ray_serve

    def post(feed):
        try:
            with urllib.request.urlopen("http://127.0.0.1:8000", json.dumps(feed).encode()) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    ray.serve.run(ray_serve.application(str(folder / "model.onnx")))
    engine = castiron.compile(folder / "model.onnx", device="cpu")
    assert castiron.can_batch(engine)
    feeds = [
        {
            "input_ids": [list(range(100 + client, 100 + client + length))] * rows,
            "attention_mask": [[1] * length] * rows,
            "token_type_ids": [[0] * length] * rows,
        }
        for client in range(4)
        for rows, length in ((1, 3), (2, 3), (1, 7))
    ]
    bad = feeds[0] | {"input_ids": [[10**9] * 3]}
    with ThreadPoolExecutor(len(feeds) + 1) as pool:
        (status, refusal), *replies = pool.map(post, [bad, *feeds])
    assert status == 400 and "out of range" in refusal["error"]
    for feed, (_, answer) in zip(feeds, replies, strict=True):
        np.testing.assert_allclose(answer["last_hidden_state"], engine(**feed), atol=1e-5)

    # What Ray puts in a batch depends on timing, so one is made here too.
    counted = mock.Mock(wraps=engine)
    arrays = [{name: np.array(value) for name, value in feed.items()} for feed in feeds]
    for feed, answer in zip(arrays, ray_serve.run_batch(counted, arrays), strict=True):
        np.testing.assert_allclose(answer["last_hidden_state"], engine(**feed), atol=1e-5)
    assert counted.run.call_count == 2
    ray.serve.shutdown()


if __name__ == "__main__":
    # With no TPU, Ray has no cause to ask Google's metadata server about one.
    ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=600 << 20,
        _node_ip_address="127.0.0.1",
    )
    {"batch": batch, "serve": serve}[sys.argv[1]](Path(sys.argv[2]))
    ray.shutdown()
