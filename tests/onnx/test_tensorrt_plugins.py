"""TensorRT's NMS plugins, against their algorithms written out a box at a time."""

import numpy as np
import pytest

import castiron
from tests.onnx.operators.building import node
from tests.support.devices import DEVICES, assert_same, compile_without_gpu
from tests.support.graphs.building import f32, i32

# The images, the boxes, and the highest score. The last has no detection.
SIZES = [(2, 40, 1), (1, 1, 1), (3, 2000, 1), (1, 9, 0.1)]


def overlap(a, b, pixel):
    def area(low, high):
        return np.prod(np.maximum(high - low + pixel, 0))

    shared = area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared)


def greedy(candidates, limit, hides):
    """Each is (score, class, position, box)."""
    kept = []
    for candidate in sorted(candidates, key=lambda own: -own[0]):
        if len(kept) < limit and not any(hides(better, candidate) for better in kept):
            kept.append(candidate)
    return kept


def padded(images, limit, no_class):
    rows = [kept + [(0, no_class, 0, np.zeros(4))] * (limit - len(kept)) for kept in images]
    scores, classes, positions, boxes = ([[own[i] for own in row] for row in rows] for i in range(4))
    return i32([[len(kept)] for kept in images]), f32(boxes), f32(scores), classes, i32(positions)


def scenes(classes_of_boxes, scale=1):
    rng = np.random.default_rng(0)
    for images, count, highest in SIZES:
        corners = rng.random((images, count, classes_of_boxes, 4), np.float32)
        corners[..., 2:] = corners[..., :2] + corners[..., 2:] / 2 + 0.2
        yield {"boxes": corners * scale, "scores": rng.random((images, count, 3), np.float32) * highest}


EFFICIENT = {
    "plain": {},
    "as_yolo_writes_it": {"background_class": [-1], "box_coding": 1, "plugin_version": "1"},
    "background": {"background_class": 1},
    "agnostic": {"class_agnostic": 1},
    "sigmoid": {"score_activation": 1},
    "boxes_by_class": {},
    "anchors": {},
    "anchors_of_centres": {"box_coding": 1},
}


def efficient(kind):
    feeds = list(scenes(3 if kind == "boxes_by_class" else 1))
    for feed in feeds:
        feed["anchors"] = feed["boxes"][:1, ::-1, 0].copy()
        feed["boxes"] = feed["boxes"] if kind == "boxes_by_class" else feed["boxes"][:, :, 0].copy()
    op = "TRT.EfficientIdxNMS_TRT" if kind == "agnostic" else "EfficientNMS_TRT"
    inputs = ["boxes", "scores"] + ["anchors"] * kind.startswith("anchors")
    limits = {"score_threshold": 0.6, "iou_threshold": 0.3, "max_output_boxes": 12}
    return node(op, inputs, feeds, "nbscp" if kind == "agnostic" else "nbsc", **limits, **EFFICIENT[kind])


def corners_of(feed, has_centres):
    boxes = feed["boxes"].reshape(*feed["scores"].shape[:2], -1, 4)
    anchors = feed["anchors"][:, :, None] if "anchors" in feed else None
    if not has_centres:
        return boxes if anchors is None else boxes + anchors
    centres, sides = boxes[..., :2], boxes[..., 2:]
    if anchors is not None:
        centres, sides = centres * anchors[..., 2:] + anchors[..., :2], np.exp(sides) * anchors[..., 2:]
    return np.concatenate([centres - sides / 2, centres + sides / 2], -1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", EFFICIENT)
def test_efficient_nms(kind, device):
    def hides(a, b):
        return (kind == "agnostic" or a[1] == b[1]) and overlap(a[3], b[3], 0) >= 0.3

    model, feeds = efficient(kind)
    engine = castiron.compile(model, device=device)
    for feed in feeds:
        scores = 1 / (1 + np.exp(-feed["scores"])) if kind == "sigmoid" else feed["scores"]
        boxes = np.broadcast_to(corners_of(feed, "box_coding" in EFFICIENT[kind]), (*scores.shape, 4))
        images = []
        for own, corners in zip(scores, boxes, strict=True):
            passing = np.argwhere((own >= 0.6) & (np.arange(3) != (1 if kind == "background" else -1)))
            images.append(greedy([(own[i, c], c, i, corners[i, c]) for i, c in passing], 12, hides))
        n, b, s, c, p = padded(images, 12, 0)
        expected = {"n": n, "b": b, "s": s, "c": i32(c)} | ({"p": p} if kind == "agnostic" else {})
        assert_same(engine.run(feed), expected)


def batched(op, shared, pixels):
    return node(
        op, ["boxes", "scores"], list(scenes(1 if shared else 3, 9 if pixels else 1)), "nbsc",
        shareLocation=shared, backgroundLabelId=0, numClasses=3, topK=15, keepTopK=10, scoreThreshold=0.4,
        iouThreshold=0.3, isNormalized=1 - pixels, clipBoxes=1 - pixels,
    )  # fmt: skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("op", "shared", "pixels"), [("BatchedNMS_TRT", 1, 0), ("BatchedNMSDynamic_TRT", 0, 1)]
)
def test_batched_nms(op, shared, pixels, device):
    model, feeds = batched(op, shared, pixels)
    engine = castiron.compile(model, device=device)
    for feed in feeds:
        images = []
        for own, corners in zip(feed["scores"], feed["boxes"], strict=True):
            kept = []
            for c in (1, 2):
                best = [
                    (own[i, c], c, i, corners[i, 0 if shared else c]) for i in np.argsort(-own[:, c])[:15]
                ]
                kept += greedy(
                    [x for x in best if x[0] > 0.4], 15, lambda a, b: overlap(a[3], b[3], pixels) > 0.3
                )
            images.append(sorted(kept, key=lambda x: -x[0])[:10])
        n, b, s, c, _ = padded(images, 10, -1)
        expected = {
            "n": n if "Dynamic" in op else n[:, 0],
            "b": b if pixels else b.clip(0, 1),
            "s": s,
            "c": f32(c),
        }
        assert_same(engine.run(feed), expected)


def test_cuda_kernels_compile():
    for case in (efficient("anchors_of_centres"), batched("BatchedNMS_TRT", 1, 0)):
        assert "nms" in compile_without_gpu(case[0], case[1][:1]).report.kernel_kinds
