"""The backend in a real Triton, through tritonclient, against ONNX Runtime. It uses a GPU if there is one."""

import importlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import castiron
from castiron._tools.cli import main
from models.triton_server import infer, minilm, sentence, serving
from tests.support.c_programs import ROOT
from tests.support.devices import assert_same, oracle
from tests.support.graphs.building import model, normal
from tests.support.hosted_models import accumulator, encoder

pytestmark = pytest.mark.hosts

# A batch then waits until it has 16 rows, so what is batched does not depend on timing.
FULL_BATCHES = "dynamic_batching { preferred_batch_size: [16] max_queue_delay_microseconds: 30000000 }"
CHAIN = """platform: "ensemble" max_batch_size: 16
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling {
  step { model_name: "sine" model_version: -1
         input_map { key: "x" value: "x" } output_map { key: "y" value: "h" } }
  step { model_name: "sine" model_version: -1
         input_map { key: "x" value: "h" } output_map { key: "y" value: "y" } }
}"""
SINE = model("g (float[N,L] x) => (float[N,L] y) { y = Sin(x) }")
SELECT = model("""g (float[N] x, float limit) => (float[M] kept, int64 count) {
    is_kept = Greater(x, limit)  kept = Compress(x, is_kept)  count = Size(kept)
}""")
MISTAKES = {
    "wrong_type": (
        'input { name: "x" data_type: TYPE_INT32 dims: [-1] }',
        "must give 'x' the type TYPE_FP32",
    ),
    "wrong_name": ('output { name: "z" data_type: TYPE_FP32 dims: [-1] }', "lists the output 'z'"),
    "wrong_option": ('parameters { key: "thread" value { string_value: "1" } }', "no option 'thread'"),
    "wrong_axis": ('parameters { key: "pad_axis" value { string_value: "Q" } }', "no input has such an axis"),
}


def add_model(repository, name, source, *flags, config=""):
    if isinstance(source, onnx.ModelProto):
        onnx.save(source, source_path := repository.parent / f"{name}.onnx")
        source = source_path
    assert main(["build", str(source), "--triton", str(repository / name), *flags]) == 0
    with (repository / name / "config.pbtxt").open("a") as file:
        file.write(config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("triton") / "models"
    add_model(
        repository,
        "minilm",
        minilm(),
        "--max-batch-size=16",
        "--pad-axis=sequence_length",
        config=FULL_BATCHES,
    )
    add_model(
        repository, "encoder", encoder(), "--max-batch-size=16", "--pad-axis=length", config=FULL_BATCHES
    )
    add_model(repository, "unpadded", encoder("ReduceMean"), "--max-batch-size=16", config=FULL_BATCHES)
    add_model(repository, "sine", SINE)
    add_model(repository, "select", SELECT)
    add_model(repository, "total", accumulator(), "--state=total=next")
    add_model(repository, "saved_state", ROOT / "tests/support/files/version_1_state.iron")
    for name, (config, _) in MISTAKES.items():
        add_model(repository, name, SINE, config=config)
    (repository / "chain/1").mkdir(parents=True)
    (repository / "chain/config.pbtxt").write_text(CHAIN)
    with serving(repository) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def call(request, server):
    protocol = importlib.import_module(f"tritonclient.{request.param}")

    def run(name, feed, outputs=None, **options):
        wanted = outputs and [protocol.InferRequestedOutput(output) for output in outputs]
        with protocol.InferenceServerClient(getattr(server, request.param)) as client:
            return infer(protocol, client, name, feed, outputs=wanted, **options)

    return run


def ask(server, question, *arguments):
    import tritonclient.http

    with tritonclient.http.InferenceServerClient(server.http) as client:
        return getattr(client, question)(*arguments)


def runs_of(server, name):
    return ask(server, "get_inference_statistics", name)["model_stats"][0]["execution_count"]


def together(call, name, feeds):
    """Each from a client of its own. Gives its outputs, or its error."""
    with ThreadPoolExecutor(len(feeds)) as pool:
        futures = [pool.submit(call, name, feed) for feed in feeds]
    return [future.exception() or future.result() for future in futures]


def tokens(rows, length):
    ids = np.random.default_rng(length).integers(0, 20, (rows, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def assert_encoded(results, source, feed):
    expected = oracle(source)(feed)
    # Triton has no scalars, so a row that is one comes as a row of one.
    assert_same(
        dict(sorted(results.items())), {"hidden": expected["hidden"], "score": expected["score"][:, None]}
    )


def test_it_listens_only_on_loopback(server):
    process = Path(f"/proc/{server.process.pid}")
    own = {os.path.basename(os.path.realpath(link)) for link in (process / "fd").iterdir()}
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in (process / "net" / name).read_text().splitlines()
    ]
    listening = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]
    assert len(listening) == 2 and set(listening) <= {"0100007F", "0000000000000000FFFF00000100007F"}


def test_the_configuration_is_filled_in_from_the_engine(server):
    config = ask(server, "get_model_config", "minilm")
    assert [(port["name"], port["data_type"], port["dims"]) for port in config["input"]] == [
        (name, "TYPE_INT64", [-1]) for name in sentence(1, 0)
    ]
    assert [(port["name"], port["dims"]) for port in config["output"]] == [("last_hidden_state", [-1, 384])]
    assert "dynamic_batching" in ask(server, "get_model_config", "sine")
    config = ask(server, "get_model_config", "total")
    assert "sequence_batching" in config and [
        port["name"] for port in config["input"] + config["output"]
    ] == ["x", "y"]


def test_minilm_answers_sixteen_clients_of_mixed_lengths_in_few_runs(server, call):
    feeds, before = [sentence(5 + client, client) for client in range(16)], runs_of(server, "minilm")
    expected = oracle(minilm())
    for feed, results in zip(feeds, together(call, "minilm", feeds), strict=True):
        assert_same(results, expected(feed))
    assert 1 <= runs_of(server, "minilm") - before <= 3


def test_without_padding_requests_of_one_shape_share_a_run(server, call):
    feeds = [tokens(rows, length) for rows in (1, 3, 4) for length in (2, 5)]
    before = runs_of(server, "unpadded")
    for feed, results in zip(feeds, together(call, "unpadded", feeds), strict=True):
        assert_encoded(results, encoder("ReduceMean"), feed)
    assert runs_of(server, "unpadded") - before == 2


def test_a_bad_request_fails_alone(call):
    feeds = [tokens(2, length) for length in range(3, 11)]
    feeds[2]["ids"][1, 1] = 20
    feeds[5]["mask"] = feeds[5]["mask"][:, :-1]
    answers = together(call, "encoder", feeds)
    assert (
        "out of range" in str(answers[2]) and "mask" in str(answers[5]) and isinstance(answers[5], Exception)
    )
    for position in (0, 1, 3, 4, 6, 7):
        assert_encoded(answers[position], encoder(), feeds[position])


def test_scalars_and_sizes_that_depend_on_data(call):
    x = np.float32([3, -1, 5, 0])
    for limit, kept in [(0, [3, 5]), (9, [])]:
        results = call("select", {"x": x, "limit": np.float32([limit])})
        assert (results["kept"].tolist(), results["count"].tolist()) == (kept, [len(kept)])
    assert list(call("select", {"x": x, "limit": np.float32([0])}, outputs=["count"])) == ["count"]


def test_an_ensemble_hands_buffers_from_one_engine_to_the_next(call):
    """With a GPU, those between the two lie on it."""
    feeds = [{"x": normal(client)(1 + client % 2, 5)} for client in range(12)]
    for feed, results in zip(feeds, together(call, "chain", feeds), strict=True):
        assert_same(results, {"y": np.sin(np.sin(feed["x"]))})


def test_each_sequence_has_its_own_state(call):
    ids, turns = [7, 8, "7", "speaker"], threading.Barrier(4, timeout=60)

    def speak(position):
        x = np.float32([position + 1, 1])
        for _ in range(2):  # an id that is used again starts anew
            for step in range(3):
                turns.wait()
                place = {"sequence_id": ids[position], "sequence_start": step == 0, "sequence_end": step == 2}
                assert_same(call("total", {"x": x}, **place), {"y": x * (step + 1)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(speak, range(4)))
    with pytest.raises(Exception, match="START"):
        call("total", {"x": np.float32([1, 1])}, sequence_id=7)


def test_a_frameworks_state_is_neither_fed_nor_returned(server):
    engine = castiron.load(ROOT / "tests/support/files/version_1_state.iron")
    config = ask(server, "get_model_config", "saved_state")
    for role, ports in {"input": engine.inputs, "output": engine.outputs}.items():
        assert [port["name"] for port in config[role]] == [port.name for port in ports]
    assert "sequence_batching" in config


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_the_configuration_is_named(server, name):
    (entry,) = (entry for entry in ask(server, "get_model_repository_index") if entry["name"] == name)
    assert entry["state"] == "UNAVAILABLE" and MISTAKES[name][1] in entry["reason"]


def test_it_serves_where_triton_is_told_not_to_complete_configurations(tmp_path):
    import tritonclient.grpc

    add_model(tmp_path / "models", "sine", SINE)
    feed = {"x": normal(0)(2, 3)}
    with (
        serving(tmp_path / "models", "--disable-auto-complete-config") as strict,
        tritonclient.grpc.InferenceServerClient(strict.grpc) as client,
    ):
        assert_same(infer(tritonclient.grpc, client, "sine", feed), {"y": np.sin(feed["x"])})
