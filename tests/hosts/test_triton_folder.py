"""What `castiron build --triton` writes, and when it lets Triton batch."""

import numpy as np
import onnx
import pytest

import castiron
from castiron._tools.cli import main
from tests.support.c_programs import output_of
from tests.support.graphs.building import model
from tests.support.hosted_models import accumulator, encoder


@pytest.fixture
def build(tmp_path, capsys):
    def run(source, *flags):
        onnx.save(source, tmp_path / "m.onnx")
        status = main(["build", str(tmp_path / "m.onnx"), "--triton", str(tmp_path / "models/m"), *flags])
        printed = capsys.readouterr()
        return (
            (printed.out + (tmp_path / "models/m/config.pbtxt").read_text()) if status == 0 else printed.err
        )

    return run


def test_the_folder_holds_the_engine_and_all_that_the_backend_needs(build, tmp_path):
    config = build(encoder(), "--device=cpu", "--threads=2")
    assert 'backend: "castiron"' in config and "KIND_CPU" in config and '"threads"' in config
    folder = (tmp_path / "models/m").rename(tmp_path / "moved")
    assert [port.name for port in castiron.load(folder / "1/model.iron").inputs] == ["ids", "mask"]
    needed = output_of("ldd", folder / "libtriton_castiron.so")
    assert f"{folder}/libcastiron.so.0" in needed and "not found" not in needed


def test_a_masked_model_is_padded_only_when_asked_and_if_that_changes_nothing(build):
    printed = build(encoder())
    assert "up to 64 rows, of equal shapes; --pad-axis=length would" in printed and "pad_axis" not in printed
    assert "up to 64 rows, padded along 'length'" in build(encoder(), "--pad-axis=length")
    assert "up to 8 rows, of equal shapes\n" in build(encoder("ReduceMean"), "--max-batch-size=8")
    assert "zeros change the results" in build(encoder("ReduceMean"), "--pad-axis=length")


def test_a_model_with_no_mask_is_padded_only_when_asked(build):
    source = model("g (float[N,L] x) => (float[N,L] y) { y = Relu(x) }")
    assert "pad_axis" not in build(source)
    assert "pad_axis" in build(source, "--pad-axis=L")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[N,3] x) => (float[N,3] y) { y = Softmax<axis=0>(x) }", "its rows affect each other"),
        ("(float[N,3] x) => (float[3,N] y) { y = Transpose(x) }", "its rows affect each other"),
        ("(float[N,3] x) => (float y) { y = ReduceSum<keepdims=0>(x) }", "its rows affect each other"),
        ("(float[1,3] x) => (float[1,3] y) { y = Relu(x) }", "input 'x' has no free first axis"),
        ("(float[N] x) => (float[N] y) { y = Relu(x) }", "no input has an axis beside its first"),
        (
            "(float[N,3] a, float[M,3] b) => (float[N,3] c, float[M,3] d) { c = Relu(a) d = Relu(b) }",
            "its inputs may differ",
        ),
    ],
)
def test_requests_that_cannot_be_joined_are_not(build, text, reason):
    printed = build(model(f"g {text}"))
    assert f"batching: none, since {reason}" in printed and "max_batch_size: 0" in printed


def rarely(other):
    """Gives `other` only for inputs that no trial makes up."""
    return model(
        f"""g (float[N,3] x) => (float[N,3] y) {{
            {other}
            is_huge = Greater(x, huge)
            y = Where(is_huge, other, x)
        }}""",
        huge=np.float32(1e6),
        zero=np.array(0),
        first=np.array([0]),
        second=np.array([1]),
        back=np.array([-1]),
        far=np.array([-(2**62)]),
        across=np.array([3, -1]),
        down=np.array([-1, 3]),
        one=np.array(1),
        three=np.array(3),
        row=np.float32([[1, 2, 3]]),
    )


@pytest.mark.parametrize(
    "other",
    [
        "other = ReduceMax(x, first)",
        "other = Softmax<axis=0>(x)",
        "other = CumSum(x, zero)",
        "other = Gather(x, first)",
        "other = Slice(x, back, far, first, back)",
        "wide = Reshape(x, across) other = Transpose(wide)",
        "t = Transpose(x) pairs = MatMul(x, t) other = MatMul(pairs, x)",
        "size = Size(x) other = Cast<to=1>(size)",
        "ones = Equal(x, x) counted = Cast<to=1>(ones) other = ReduceSum(counted, first)",
        "n = Shape<end=1>(x) size = Concat<axis=0>(second, n) t = Transpose(row) wide = Expand(t, size) "
        "other = Reshape(wide, down)",
        "n = Shape<end=1>(x) more = Sub(n, second) pads = Concat<axis=0>(first, first, more, first) "
        "other = Pad(row, pads)",
        "n = Shape<end=1>(x) count = Squeeze(n) r = Range(zero, count, one) start = Mul(r, three) "
        "turn = Mod(r, three) at = Add(start, turn) flat = Reshape(x, back) taken = Gather(flat, at) "
        "other = Unsqueeze(taken, second)",
        "n = Shape<end=1>(x) size = Concat<axis=0>(second, second, n) deep = Unsqueeze(x, back) "
        "wide = Expand(deep, size) flat = Flatten(wide) end = Unsqueeze(three, first) "
        "other = Slice(flat, first, end, second)",
    ],
)
def test_rows_that_meet_only_for_rare_inputs_are_not_batched(build, other):
    printed = build(rarely(other))
    assert "batching: none, since its rows may affect each other" in printed
    assert "max_batch_size: 0" in printed


@pytest.mark.parametrize("test", ["Equal", "Less", "Greater"])
@pytest.mark.parametrize(("axis", "size"), [(0, 1), (0, 100), (1, 100)])
def test_a_branch_on_a_size_is_not_batched(build, test, axis, size):
    mixing, plain = (
        "mixing () => (float[N,T] a) { a = Softmax<axis=0>(x) }",
        "plain () => (float[N,T] b) { b = Neg(x) }",
    )
    body = f"""sizes = Shape(x) size = Gather(sizes, axis) is_it = {test}(size, number)
        y = If<then_branch={mixing}, else_branch={plain}>(is_it)"""
    source = model(
        f"g (float[N,T] x) => (float[N,T] y) {{ {body} }}",
        axis=np.array(axis),
        number=np.array(size + (test == "Less")),
    )
    assert "batching: none, since" in build(source)


@pytest.mark.parametrize(
    "other",
    [
        "other = ReduceMax(x, second)",
        "other = Slice(x, back, far, second, back)",
        "flat = Reshape(x, back) root = Sqrt(flat) other = Reshape(root, down)",
        "t = Transpose(x) weights = Softmax<axis=0>(t) other = Transpose(weights)",
        "best = ArgMax<axis=1>(x) other = GatherElements<axis=1>(x, best)",
    ],
)
def test_rows_that_stay_apart_are_batched(build, other):
    assert "up to 64 rows" in build(rarely(other))


@pytest.mark.parametrize("is_many", ["Greater(rows, limit)", "Less(rows, limit)", "Equal(rows, limit)"])
def test_a_model_that_branches_on_the_number_of_rows_is_not_batched(build, is_many):
    source = model(
        f"""g (float[N,3] x) => (float[N,3] y) {{
            rows = Shape<end=1>(x)
            is_many = {is_many}
            y = If(is_many) <then_branch = a () => (float[N,3] p) {{ p = Neg(x) }},
                             else_branch = b () => (float[N,3] q) {{ q = Abs(x) }}>
        }}""",
        limit=np.array([8]),
    )
    assert "batching: none, since its graph depends" in build(source)


def test_an_output_whose_rows_stop_growing_is_not_batched(build):
    body = "n = Shape<end=1>(x) few = Min(n, most) size = Concat<axis=0>(few, width) y = Expand(row, size)"
    constants = {"most": np.array([8]), "width": np.array([3]), "row": np.float32([[1, 2, 3]])}
    source = model(f"g (float[N,3] x) => (float[M,3] y) {{ {body} }}", **constants)
    assert "batching: none, since the first axis of 'y' is not the batch" in build(source)


def test_a_model_with_state_is_not_batched(build):
    assert "each sequence has its own state" in build(accumulator(), "--state=total=next")


def test_what_triton_cannot_serve_is_refused_before_anything_is_written(build, tmp_path):
    assert "no free first axis" in build(accumulator(), "--max-batch-size=4")
    assert "a count of rows" in build(encoder(), "--max-batch-size=-1")
    assert "is a sequence" in build(model("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"))
    assert not (tmp_path / "models").exists()


def test_a_program_can_ask_whether_to_batch():
    assert castiron.can_batch(castiron.compile(encoder()))
    assert not castiron.can_batch(castiron.compile(rarely("other = Softmax<axis=0>(x)")))
    assert not castiron.can_batch(castiron.compile(accumulator(), states={"total": "next"}))
