"""A real Triton, on loopback only, and requests for it."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from castiron import _core
from castiron._runtime.options import find_cuda_libraries

HOST = "127.0.0.1"


def triton_program():
    """$CASTIRON_TRITON, or else NVIDIA's build from PyPI. That is unpacked, since it pins an old NumPy."""
    if given := os.environ.get("CASTIRON_TRITON"):
        return Path(given)
    folder = Path(__file__).resolve().parents[1] / "build/triton"
    program = folder / "pytriton/tritonserver/bin/tritonserver"
    if not os.access(program, os.X_OK):
        download = ["download", "--quiet", "--no-deps", "--dest", folder, "nvidia-pytriton==0.7.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extractall(folder)
        program.chmod(0o755)
    return program


@dataclass
class Server:
    process: subprocess.Popen
    http: str
    grpc: str
    log: Path


def free_ports():
    with socket.create_server((HOST, 0)) as first, socket.create_server((HOST, 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def environment():
    """With the way to the NVIDIA libraries that this Python has."""
    find_cuda_libraries()
    folders = [os.path.dirname(path) for _, version, path in _core.cuda_libraries() if version]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


@contextlib.contextmanager
def serving(repository, *flags):
    """A model that fails to load does not stop the others."""
    http, grpc = free_ports()
    log = repository.with_suffix(".log")
    command = [
        triton_program(),
        f"--model-repository={repository}",
        *(f"--http-address={HOST}", f"--http-port={http}", f"--grpc-address={HOST}", f"--grpc-port={grpc}"),
        *("--allow-metrics=false", "--allow-gpu-metrics=false", "--allow-cpu-metrics=false"),
        *("--exit-on-error=false", "--exit-timeout-secs=5", *flags),
    ]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment())
    try:
        deadline = time.monotonic() + 300
        while "Started HTTPService" not in log.read_text() or not (is_open(http) and is_open(grpc)):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield Server(process, f"{HOST}:{http}", f"{HOST}:{grpc}", log)
        assert process.poll() is None, log.read_text()
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def infer(protocol, client, name, feed, **options):
    """`protocol` is tritonclient's http or grpc module. Gives the outputs by name."""
    from tritonclient.utils import np_to_triton_dtype

    inputs = [
        protocol.InferInput(key, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in feed.items()
    ]
    result = client.infer(name, inputs, **options)
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]]
        if isinstance(response, dict)
        else [o.name for o in response.outputs]
    )
    return {key: result.as_numpy(key) for key in names}


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def sentence(length, seed):
    ids = np.random.default_rng(seed).integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
