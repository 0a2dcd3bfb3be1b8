import numpy as np

from tests.onnx.operators.building import node, sweep, whole
from tests.support.graphs.building import f32, i64, normal

r = normal(1)
IMAGES = [{"x": r(*shape)} for shape in ((1, 2, 7, 10), (2, 2, 12, 5), (3, 2, 9, 9))]
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@sweep(mode=["nearest", "linear", "cubic"], coordinates=COORDINATES)
def resize_by_scales(mode, coordinates):
    inputs = ["x", None, f32([1, 1, 0.7, 1.6])]
    return node("Resize", inputs, IMAGES, mode=mode, coordinate_transformation_mode=coordinates)


@sweep(mode=["nearest", "linear", "cubic"], coordinates=["align_corners", "pytorch_half_pixel"])
def resize_to_a_pixel_or_two(mode, coordinates):
    feeds = [{"x": r(n, 1, h, w)} for n, h, w in ((1, 2, 4), (2, 4, 4), (3, 5, 9))]
    options = {"mode": mode, "nearest_mode": "floor", "coordinate_transformation_mode": coordinates}
    return node("Resize", ["x", None, f32([1, 1, 0.6, 0.6])], feeds, **options)


@sweep(mode=["linear", "cubic"], antialias=[0, 1], exclude=[0, 1], by=["scales", "sizes"])
def resize_filter(mode, antialias, exclude, by):
    if mode == "linear" and exclude and not antialias:
        return None
    feeds = [
        feed | {"sizes": i64(size)} for feed, size in zip(IMAGES, ([3, 4], [5, 11], [2, 7]), strict=True)
    ]
    inputs = ["x", None, f32([0.4, 0.75])] if by == "scales" else ["x", None, None, "sizes"]
    return node("Resize", inputs, feeds, mode=mode, antialias=antialias, exclude_outside=exclude, axes=[2, 3])


@sweep(policy=["not_larger", "not_smaller"], mode=["nearest", "linear"])
def resize_keeping_aspect(policy, mode):
    inputs = ["x", None, None, i64([6, 8])]
    return node("Resize", inputs, IMAGES, mode=mode, axes=[2, 3], keep_aspect_ratio_policy=policy)


@sweep(mode=["nearest", "linear", "cubic"])
def resize_crop(mode):
    feeds = [feed | {"roi": f32([0.11, -0.2, 1.3, 0.83]) + i / 17} for i, feed in enumerate(IMAGES)]
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    return node("Resize", ["x", "roi", None, i64([5, 6])], feeds, mode=mode, axes=[2, 3], **options)


@sweep()
def resize_opset11_centres():
    options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    return node("Resize", ["x", f32([]), f32([1, 1, 1.5, 0.5])], IMAGES, opset=11, **options)


@sweep(opset=[9, 10], mode=["nearest", "linear"])
def resize_legacy(opset, mode):
    op, scale = ("Upsample", 2) if opset == 9 else ("Resize", 0.6)
    return node(op, ["x", f32([1, 1, scale, 1.5])], IMAGES, opset=opset, mode=mode)


@sweep(dtype=[np.uint8, np.int8])
def resize_integers(dtype):
    feeds = [{"x": whole(n)(dtype, 1, 2, n, 4)} for n in (3, 5)]
    return node("Resize", ["x", None, f32([1, 1, 2, 2])], feeds, mode="linear")


@sweep(
    mode=["nearest", "linear", "cubic"],
    padding=["zeros", "border", "reflection"],
    corners=[0, 1],
    axes=[2, 3],
)
def grid_sample(mode, padding, corners, axes):
    if axes == 3 and (mode == "cubic" or corners):
        return None
    feeds = [
        {"x": r(n, 2, *[4, n + 2, 3][:axes]), "grid": r(n, *[3, 2 * n, 2][:axes], axes) * 1.5} for n in (1, 3)
    ]
    return node("GridSample", ["x", "grid"], feeds, mode=mode, padding_mode=padding, align_corners=corners)


@sweep(mode=["nearest", "linear"], padding=["zeros", "reflection"], axes=[2, 3])
def grid_sample_of_a_weight(mode, padding, axes):
    feeds = [{"grid": r(2, *[3, 40 * n, 2][:axes], axes) * 1.5} for n in (1, 3)]
    image = r(2, 19, *[4, 6, 3][:axes])
    return node("GridSample", [image, "grid"], feeds, mode=mode, padding_mode=padding)


@sweep(corners=[0, 1], axes=[2, 3])
def affine_grid(corners, axes):
    feeds = [{"theta": r(n, axes, axes + 1), "size": i64([n, 3, 4, n + 1, 5][: axes + 2])} for n in (1, 3)]
    return node("AffineGrid", ["theta", "size"], feeds, align_corners=corners)


def boxes(count):
    starts = r(count, 2) * 5 + 4
    return np.concatenate([starts, starts + np.abs(r(count, 2)) * 12], 1)


@sweep(mode=["avg", "max"], samples=[0, 2], opset=[10, 16])
def roi_align(mode, samples, opset):
    feeds = [
        f | {"boxes": boxes(n), "at": np.arange(n) % len(f["x"])}
        for f, n in zip(IMAGES, (1, 7, 0), strict=True)
    ]
    options = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": samples}
    return node("RoiAlign", ["x", "boxes", "at"], feeds, opset=opset, mode=mode, **options)


@sweep()
def max_roi_pool():
    feeds = [f | {"boxes": np.insert(boxes(5), 0, np.arange(5) % len(f["x"]), 1)} for f in IMAGES]
    return node("MaxRoiPool", ["x", "boxes"], feeds, opset=21, pooled_shape=[2, 3], spatial_scale=0.5)


EXPERIMENTAL = {
    "Affine": {"alpha": 0.3, "beta": 2.0},
    "Crop": {"border": [1, 0, 0, 2]},
    "Crop to a size": {"border": [0, 1, 0, 0], "scale": [2, 3]},
    "ImageScaler": {"scale": 0.25, "bias": [1.0, -2.0, 0.5]},
    "ParametricSoftplus": {"alpha": 0.3, "beta": 2.0},
    "Scale": {"scale": 1.5},
    "ScaledTanh": {"alpha": 0.3, "beta": 2.0},
}


@sweep(op=EXPERIMENTAL)
def experimental(op):
    feeds = [{"x": r(n, 3, n + 3, 2 * n + 2)} for n in (1, 3)]
    return node(op.split()[0], ["x"], feeds, opset=8, **EXPERIMENTAL[op])


@sweep()
def dynamic_slice():
    feeds = [{"x": r(n, 9), "from": i64([n]), "to": i64([-1])} for n in (1, 3)]
    return node("DynamicSlice", ["x", "from", "to", i64([1])], feeds, opset=9)
