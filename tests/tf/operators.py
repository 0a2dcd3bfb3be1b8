"""The ops that compute, family by family."""

import itertools

import numpy as np
import tensorflow as tf

from tf.building import case, each, lead, normal, spec, trace

raw = tf.raw_ops
IMAGES = [(2, 9, 8, 4), (1, 6, 11, 4)]
MATRICES = [(3, 5), (4, 2)]


@case
def unary_functions(rng):
    anywhere = "Neg Abs Sign Floor Ceil Rint Round Exp Expm1 Sin Cos Atan Sinh Cosh Tanh Asinh Erf Erfc"
    anywhere += " Sigmoid Square"

    def f(x):
        inside, odd = tf.tanh(x) * 0.9, tf.math.log(tf.round(x))
        return (
            *(getattr(raw, op)(x=x) for op in anywhere.split()),
            *(getattr(raw, op)(x=inside) for op in ("Asin", "Acos", "Atanh", "Log1p", "Tan")),
            *(
                getattr(raw, op)(x=inside + 2)
                for op in ("Log", "Sqrt", "Rsqrt", "Reciprocal", "Acosh", "Lgamma")
            ),
            *(getattr(raw, op)(x=odd) for op in ("IsNan", "IsInf", "IsFinite")),
            *(getattr(tf.nn, op)(x * 4) for op in ("relu", "relu6", "elu", "selu", "softplus", "softsign")),
            *(tf.nn.leaky_relu(x), tf.nn.silu(x), tf.nn.gelu(x), tf.nn.gelu(x, approximate=True)),
        )

    return trace(f, spec(None, None)), [(lead(x, 0.5, -2.5, 0),) for (x,) in each(rng, *MATRICES)]


@case
def binary_functions(rng):
    ops = "Sub RealDiv FloorDiv FloorMod Mod Minimum Maximum SquaredDifference"
    ops += " Less LessEqual Greater GreaterEqual Equal NotEqual"

    def f(a, b):
        return (
            *(getattr(raw, op)(x=a, y=b) for op in ops.split()),
            *(
                getattr(raw, op)(x=tf.nn.relu(a), y=tf.nn.relu(b))
                for op in ("DivNoNan", "MulNoNan", "Xlog1py", "Pow")
            ),
            *(tf.math.xdivy(tf.nn.relu(a), b), tf.math.xlogy(tf.nn.relu(a), b * b), tf.atan2(a, b)),
            *(tf.add_n([a, a * b, a]), raw.ClipByValue(t=a, clip_value_min=-0.5, clip_value_max=0.3)),
            *(tf.where((a > 0) & ~(b > 0) | (a < -1), a, b), raw.Select(condition=a[:, 0] > 0, x=a, y=-a)),
            raw.Equal(x=a, y=tf.zeros([7]), incompatible_shape_error=False),
        )

    return trace(f, spec(None, None), spec(None)), [(normal(rng, *s), normal(rng, s[1])) for s in MATRICES]


@case
def integer_arithmetic(rng):
    def f(a, b):
        ops = ("FloorDiv", "TruncateDiv", "FloorMod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mul")
        results = [
            tf.truncatemod(a, b),
            tf.bitwise.invert(a),
            tf.reduce_mean(a),
            tf.pow(b, 3),
            tf.bitcast(a, tf.float32) > 0,
        ]
        for dtype in (tf.int8, tf.uint8, tf.int16, tf.int32, tf.int64):
            results += [getattr(raw, op)(x=tf.cast(a, dtype), y=tf.cast(b, dtype)) for op in ops]
        return *results, tf.bitwise.left_shift(a, b * 8), tf.bitwise.right_shift(a, b * 8)

    calls = [
        (
            rng.integers(-120, 0, n, np.int32) * (-1) ** np.arange(n, dtype=np.int32) * 2**23 + 77,
            rng.choice(np.int32([-7, -2, 3, 5]), n),
        )
        for n in (9, 4)
    ]
    return trace(f, *[spec(None, dtype=tf.int32)] * 2), calls


@case
def casts_between_all_dtypes(rng):
    wholes = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    names = ["bool", *wholes, "float16", "bfloat16", "float32", "float64"]

    def f(x):
        # Only a float that is out of an integer's range has no defined answer.
        rows = [tf.stack([tf.cast(tf.cast(x, source), target) for source in names]) for target in names]
        wrapped = [tf.cast(tf.cast(x * -999, tf.int64), target) for target in names if target != "float16"]
        truncated = [raw.Cast(x=x, DstT=target, Truncate=True) for target in (tf.float16, tf.bfloat16)]
        return *rows, *wrapped, *((tf.cast(y, tf.float32) - x) * 1024 for y in truncated)

    return trace(f, spec(None)), [(lead(rng.uniform(0, 120, n).astype(np.float32), 0, 0.5),) for n in (9, 3)]


@case
def reductions(rng):
    def f(x):
        reducers = (tf.reduce_sum, tf.reduce_prod, tf.reduce_min, tf.reduce_max, tf.reduce_mean)
        return (
            *(
                reduce(x, axes, keep)
                for reduce in reducers
                for axes, keep in [(None, False), ([0, -1], True), ([], False)]
            ),
            *(
                tf.reduce_all(x > -1, 1),
                tf.reduce_any(x > 1, 0),
                tf.argmax(tf.round(x), 1),
                tf.argmin(x, -1, tf.int32),
            ),
            *(tf.cumsum(x, 1, True, True), tf.math.cumprod(x, -1), tf.nn.softmax(x, 1), tf.nn.log_softmax(x)),
            *(
                tf.nn.l2_loss(x),
                tf.reduce_logsumexp(x, 1),
                tf.math.l2_normalize(x, -1),
                *tf.nn.moments(x, [1]),
            ),
        )

    return trace(f, spec(None, None, None)), each(rng, (2, 3, 4), (1, 5, 2))


@case
def tensors_from_sizes(rng):
    def f(x):
        rows, columns = tf.unstack(tf.shape(x))
        return (
            *(tf.size(x, tf.int64), tf.rank(x), *tf.shape_n([x, x[0]]), tf.fill([columns, 2], x[0, 0])),
            *(tf.zeros_like(x), tf.ones_like(x, tf.int32), tf.broadcast_to(x, [2, rows, columns])),
            *(
                tf.range(rows),
                tf.range(columns, -3, -2),
                tf.range(tf.cast(rows, tf.float32)),
                tf.range(0.1, 1.0, 0.25),
            ),
            *(
                tf.one_hot(tf.range(-1, 4), columns),
                tf.one_hot(tf.argmax(x), 3, 7, -1, axis=0),
                tf.sequence_mask(tf.range(rows), columns),
            ),
            *(tf.linalg.band_part(x, *band) for band in [(-1, 0), (1, -1), (0, 1)]),
            *(
                tf.broadcast_dynamic_shape(tf.shape(x), [3, 1, 1]),
                tf.ensure_shape(x, [None, None]),
                tf.linspace(0.0, 1.0, rows),
            ),
            *(tf.eye(rows), tf.eye(rows, columns, dtype=tf.int32), tf.linalg.diag(x), tf.linalg.diag_part(x)),
        )

    return trace(f, spec(None, None)), each(rng, *MATRICES)


@case
def movement(rng):
    def f(x):
        margins = [[0, 0], [2, 1], [0, 3], [0, 0]]
        even = x[:, :6, :8]
        return (
            *(tf.reshape(x, [-1, 2]), tf.expand_dims(x, -2), tf.squeeze(x[:, :1], 1), tf.squeeze(x[:1, :1])),
            *(
                tf.transpose(x, [2, 0, 3, 1]),
                tf.stack([x, -x], -2),
                tf.tile(x, [1, 2, 1, 3]),
                *tf.unstack(x, axis=3),
            ),
            *(tf.pad(x, margins, mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")),
            *(tf.pad(x, margins, constant_values=2.5), tf.reverse(x, [1, -1]), tf.roll(x, [-1, 13], [1, 2])),
            tf.reverse_sequence(x, tf.range(tf.shape(x)[0]) * 2 + 3, 1, 0),
            *(tf.nn.space_to_depth(even, 2), tf.nn.depth_to_space(x, 2), tf.repeat(x, 2, 1)),
            tf.space_to_batch(even, [2, 3], [[1, 1], [0, 1]]),
            tf.batch_to_space(tf.tile(x, [6, 1, 1, 1]) * tf.range(4.0), [3, 2], [[1, 2], [0, 1]]),
        )

    return trace(f, spec(None, None, None, 4)), each(rng, *IMAGES)


@case
def unpack_and_split_an_unknown_axis(rng):
    def f(x):
        half = tf.shape(x)[1] // 2
        return *tf.unstack(x, 3), *tf.split(x, [half, 0, -1], 1), x[half:], x[:, -100::-1], x[:, 1::half]

    return trace(f, spec(None, None)), each(rng, (3, 5), (3, 8), (3, 2))


@case
def gathers_and_scatters(rng):
    def f(x, ids):
        pairs = tf.stack([ids[:, 0] % tf.shape(x)[0], ids[:, 1]], 1)
        rows = x[:, 0] * 2
        segments = (tf.math.unsorted_segment_sum, tf.math.unsorted_segment_max, tf.math.unsorted_segment_prod)
        scatters = (
            tf.tensor_scatter_nd_add,
            tf.tensor_scatter_nd_sub,
            tf.tensor_scatter_nd_max,
            tf.tensor_scatter_nd_min,
        )
        return (
            *(
                tf.gather(x, ids, axis=1),
                tf.gather(x, ids, batch_dims=1),
                tf.gather(x, ids, axis=2, batch_dims=1),
            ),
            *(tf.gather(x, 1, axis=-1), tf.gather_nd(x, pairs), tf.gather_nd(x, ids[:, :1], 1)),
            *(tf.scatter_nd(pairs, rows, tf.shape(x)), tf.tensor_scatter_nd_update(x, pairs[:1], rows[:1])),
            *(scatter(x, pairs, rows) for scatter in scatters),
            *(reduce(x, ids[:, 0] - 1, 3) for reduce in segments),
            raw.TensorStridedSliceUpdate(
                input=x,
                begin=[0, 2],
                end=[0, 0],
                strides=[1, -2],
                value=rows[:, None],
                begin_mask=1,
                end_mask=1,
            ),
        )

    calls = [(normal(rng, n, 3, 4), rng.integers(0, 3, (n, k), np.int32)) for n, k in [(2, 2), (5, 4)]]
    return trace(f, spec(None, None, None), spec(None, None, dtype=tf.int32)), calls


@case
def sizes_from_data(rng):
    def f(x):
        whole = tf.cast(tf.reshape(x, [-1]) * 2, tf.int32)
        return (
            *(
                tf.where(x > 0.5),
                tf.boolean_mask(x, x[:, 0] > 0),
                *tf.unique_with_counts(whole),
                *tf.math.top_k(x, 2),
            ),
            *(tf.argsort(x), tf.searchsorted(tf.sort(x), x, "right"), tf.searchsorted(tf.sort(x), -x)),
            *(x[:, : tf.argmax(x[0], output_type=tf.int32)], tf.repeat(whole, tf.abs(whole))),
        )

    return trace(f, spec(None, None)), [*each(rng, *MATRICES), (-np.ones((2, 3), np.float32),)]


@case
def products(rng):
    weights = normal(rng, 4, 3)

    def f(x):
        return (
            *(tf.matmul(x[0], weights), tf.matmul(x[0], x[0], True), tf.matmul(x, x[:1], adjoint_b=True)),
            *(
                tf.tensordot(x, tf.constant(weights), [[2], [0]]),
                tf.einsum("bij,jk->kbi", x, weights),
                tf.einsum("...ij,...kj->...ik", x, x),
            ),
            raw.BatchMatMulV3(x=tf.cast(x * 30, tf.int8), y=tf.cast(weights * 30, tf.int8), Tout=tf.int32),
        )

    return trace(f, spec(None, None, 4)), each(rng, (2, 3, 4), (3, 1, 4))


def _layers(rng):
    """Most of these TensorFlow runs on a CPU only with their channels last."""
    dense, grouped, depthwise, back = (
        normal(rng, *s) for s in [(3, 2, 4, 5), (3, 3, 2, 6), (2, 3, 4, 2), (3, 2, 5, 4)]
    )
    gain, offset, mean, variance = normal(rng, 4), normal(rng, 4), normal(rng, 4), normal(rng, 4) ** 2

    def layers(x, order):
        def arranged(*sizes):
            return [sizes["NHWC".index(letter)] for letter in order]

        batch, rows, columns = (tf.shape(x)[order.index(letter)] for letter in "NHW")
        margins = arranged([0, 0], [1, 2], [0, 1], [0, 0])
        norm = {"x": x, "scale": gain, "offset": offset, "data_format": order}
        results = [
            tf.nn.conv2d(x, dense, 2, margins, order),
            tf.nn.conv2d(x, grouped, 1, "SAME", order),
            tf.nn.max_pool2d(x, 3, 2, margins, order),
            tf.nn.bias_add(x, offset, order),
            raw.FusedBatchNormV3(**norm, mean=mean, variance=variance, is_training=False)[0],
            raw.FusedBatchNormV3(**norm, mean=[], variance=[], epsilon=0.01)[0],
            tf.nn.depth_to_space(x, 2, data_format=order),
            tf.nn.conv2d_transpose(
                x, back, arranged(batch, rows * 2 - 1, columns * 3, 5), [2, 3], "SAME", order
            ),
            tf.nn.conv2d_transpose(x, back, arranged(batch, rows * 2 + 2, columns * 2, 5), 2, "VALID", order),
        ]
        for padding in ("SAME", "VALID"):
            results += [
                tf.nn.conv2d(x, dense, [3, 2], padding, order),
                tf.nn.depthwise_conv2d(x, depthwise, arranged(1, 2, 2, 1), padding, order),
                tf.nn.max_pool2d(x, [2, 3], 2, padding, order),
                tf.nn.avg_pool2d(x, [3, 2], [1, 2], padding, order),
            ]
        return results

    return layers


@case
def layers_with_channels_last(rng):
    layers = _layers(rng)
    return trace(lambda x: layers(x, "NHWC"), spec(None, None, None, 4)), each(rng, *IMAGES)


@case
def layers_with_channels_first(rng):
    layers = _layers(rng)

    def oracle(x):
        return [tf.transpose(y, [0, 3, 1, 2]) for y in layers(tf.transpose(x, [0, 2, 3, 1]), "NHWC")]

    calls = [(x.transpose(0, 3, 1, 2),) for (x,) in each(rng, *IMAGES)]
    return trace(lambda x: layers(x, "NCHW"), spec(None, 4, None, None)), calls, oracle


@case
def other_windows(rng):
    line, cube, depthwise = normal(rng, 3, 4, 2), normal(rng, 2, 3, 2, 2, 3), normal(rng, 3, 3, 4, 1)

    def f(x):
        volume = tf.reshape(x, tf.concat([tf.shape(x)[:3], [2, 2]], 0))
        convolved = tf.nn.conv3d(volume, cube, [1, 2, 1, 1, 1], "SAME")
        return (
            *(tf.nn.conv1d(x[:, 0], line, 2, "SAME"), convolved),
            tf.nn.conv3d_transpose(convolved, cube, tf.shape(volume), [1, 2, 1, 1, 1], "SAME"),
            *(tf.nn.max_pool3d(volume, 2, 2, "SAME"), tf.nn.avg_pool3d(volume, 2, 1, "VALID")),
            tf.nn.depthwise_conv2d(x, depthwise, [1, 1, 1, 1], "SAME", dilations=[2, 2]),
            raw.MaxPoolV2(input=x, ksize=[1, 2, 2, 1], strides=[1, 1, 2, 1], padding="SAME"),
            tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
            *(tf.nn.lrn(x, 1, 2.0, 0.5, 0.75), tf.nn.max_pool2d(x, 7, 1, "VALID")),
        )

    return trace(f, spec(None, None, None, 4)), each(rng, *IMAGES)


@case
def padding_before_windows(rng):
    """Zeros become a window's own padding only where that changes nothing."""
    kernel = normal(rng, 3, 3, 4, 2)

    def f(x):
        results = []
        for margin, fill in [(1, 0.0), (3, 0.0), (1, 1.0)]:
            margins = [[0, 0], [margin, 0], [1, margin], [0, 0]]
            plain, rectified = (tf.pad(y, margins, constant_values=fill) for y in (x - 1, tf.nn.relu(x)))
            results += [tf.nn.conv2d(plain, kernel, 2, padding) for padding in ("SAME", "VALID")]
            results += [
                tf.nn.max_pool2d(y, 3, 2, padding)
                for y in (plain, rectified)
                for padding in ("SAME", "VALID")
            ]
            results.append(tf.nn.avg_pool2d(plain, 3, 2, "SAME"))
        return results

    return trace(f, spec(None, None, None, 4)), each(rng, *IMAGES)


@case
def spelled_out_norms(rng):
    gain, offset = normal(rng, 6), normal(rng, 6)

    def f(x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        across = tf.reduce_mean(x, 1, keepdims=True)
        residue = tf.reduce_mean(x - mean, 1, keepdims=True)
        return (
            tf.nn.batch_normalization(x, mean, variance, offset, gain, 1e-3),
            # Near misses: another mean, and a correction that does not vanish.
            tf.nn.batch_normalization(x, across, variance, offset, gain, 1e-3),
            (x - mean) * (tf.math.rsqrt(tf.maximum(variance - tf.square(residue), 0.0) + 1.0) * gain),
        )

    return trace(f, spec(None, None, 6)), each(rng, (2, 3, 6), (1, 5, 6))


@case
def resizes(rng):
    def f(x, size):
        results = [raw.ResizeArea(images=x, size=size, align_corners=corners) for corners in (False, True)]
        for op, (corners, centres) in itertools.product(
            (raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic),
            [(False, False), (True, False), (False, True)],
        ):
            results.append(op(images=x, size=size, align_corners=corners, half_pixel_centers=centres))
        pixels = tf.cast(tf.abs(x) * 50, tf.uint8)
        return *results, tf.image.resize(pixels, size) / 50, tf.image.resize(pixels, size, "nearest")

    sizes = np.int32([[13, 5], [4, 22], [1, 8]])
    calls = [(normal(rng, *shape), size) for shape, size in zip([*IMAGES, IMAGES[0]], sizes, strict=True)]
    return trace(f, spec(None, None, None, 4), spec(2, dtype=tf.int32)), calls


@case
def filtered_resizes_and_crops(rng):
    boxes = np.float32([[0.1, 0.2, 0.83, 0.9], [-0.21, 0.33, 0.7, 1.3], [0.9, 0.8, 0.13, 0.11]])

    def f(x):
        methods = ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")
        images = tf.range(3) % tf.shape(x)[0]
        return (
            *(tf.image.resize(x, (4, 13), method, antialias=True) for method in methods),
            tf.image.resize(x, (4, 13), "lanczos3"),
            raw.ScaleAndTranslate(
                images=x, size=[7, 7], scale=[0.7, 1.3], translation=[1.5, -2.1], kernel_type="box"
            ),
            tf.image.crop_and_resize(x, boxes, images, (3, 4), extrapolation_value=7.0),
            tf.image.crop_and_resize(x, boxes, images, (1, 5), "nearest"),
            tf.image.resize_with_pad(x, 8, 8),
        )

    return trace(f, spec(None, None, None, 4)), each(rng, *IMAGES)


def _boxes(rng, *shape):
    corners = rng.uniform(-0.1, 0.5, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(0.3, 0.7, (*shape, 2))], -1).astype(np.float32)


@case
def suppression_of_one_class(rng):
    def f(boxes, scores):
        given = {"boxes": boxes, "scores": scores, "max_output_size": 6, "iou_threshold": 0.4}
        return (
            *(raw.NonMaxSuppression(**given), raw.NonMaxSuppressionV2(**given)),
            tf.image.non_max_suppression(**given, score_threshold=0.2),
            *raw.NonMaxSuppressionV4(**given, score_threshold=0.2, pad_to_max_output_size=True),
            *tf.image.non_max_suppression_with_scores(**given, score_threshold=0.2),
            *tf.image.non_max_suppression_with_scores(**given, score_threshold=0.2, soft_nms_sigma=0.3),
        )

    calls = [(_boxes(rng, n), normal(rng, n) + shift) for n, shift in [(30, 0), (4, 1), (5, -9), (0, 0)]]
    return trace(f, spec(None, 4), spec(None)), calls


@case
def suppression_of_all_classes(rng):
    def f(boxes, scores):
        suppress = tf.image.combined_non_max_suppression
        return (
            *suppress(boxes[:, :, :1], scores, 3, 5, 0.4, 0.3),
            *suppress(boxes, scores, 2, 40, 0.5, -0.5, pad_per_class=True, clip_boxes=False),
        )

    calls = [
        (_boxes(rng, b, n, 3), normal(rng, b, n, 3) + shift)
        for b, n, shift in [(2, 20, 0), (3, 1, 0), (1, 6, -9)]
    ]
    return trace(f, spec(None, None, 3, 4), spec(None, None, 3)), calls
