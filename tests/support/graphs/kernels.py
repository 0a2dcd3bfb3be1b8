"""Matmuls, convolutions, pools and attention, at sizes that reach each kernel's tiles, tails and splits."""

import numpy as np

from tests.support.graphs.building import cases, f32, i64, model, normal


@cases(
    aligned=(64, 128, "Relu", (1, 70, 300)),
    deep=(1024, 64, "Identity", (3, 64)),
    ragged=(40, 37, "Tanh", (1, 9, 130)),
    unaligned_depth=(45, 24, "Relu", (2, 33)),
    shallow=(6, 16, "Sigmoid", (1, 5)),
    shallow_and_wide=(13, 72, "Relu", (1, 50)),
    vocabulary=(64, 301, "Identity", (1, 200)),
    vocabulary_aligned=(512, 264, "Relu", (3, 130)),
    one_column=(48, 1, "Identity", (1, 7)),
)
def dense_layer(depth, width, activation, row_counts):
    r = normal(1)
    m = model(
        f"""
    g (float[M,{depth}] x, float[M,{width}] residual) => (float[M,{width}] y) {{
        product = Gemm<transB=1>(x, w, b)
        total = Add(product, residual)
        y = {activation}(total)
    }}""",
        w=r(width, depth) / f32(depth**0.5),
        b=r(width),
    )
    return m, [{"x": r(rows, depth), "residual": r(rows, width)} for rows in row_counts]


@cases(plain=("Identity",), transposed=("Transpose<perm=[0,1,3,2]>",))
def matmul_of_two_inputs(movement):
    r = normal(2)
    m = model(f"""
    g (float[B,2,M,K] a, float[B,1,?,?] b) => (float[B,2,M,N] y) {{
        right = {movement}(b)
        y = MatMul(a, right)
    }}""")
    order = 1 if movement == "Identity" else -1
    sizes = ((1, 5, 7, 3), (3, 17, 40, 33), (2, 1, 1, 1))
    return m, [{"a": r(b, 2, rows, k) / 3, "b": r(b, 1, *(k, n)[::order])} for b, rows, k, n in sizes]


@cases(plain=("Identity",), transposed=("Transpose<perm=[0,2,1]>",))
def matmul_of_a_transposed_input(movement):
    r = normal(2)
    m = model(f"""
    g (float[B,K,M] a, float[B,?,?] b) => (float[B,M,N] y) {{
        left = Transpose<perm=[0,2,1]>(a)
        right = {movement}(b)
        product = MatMul(left, right)
        y = Tanh(product)
    }}""")
    order = 1 if movement == "Identity" else -1
    sizes = ((1, 5, 7, 3), (3, 16, 40, 32), (2, 1, 1, 1), (2, 1, 9, 4), (2, 9, 1, 4), (1, 33, 301, 8))
    return m, [{"a": r(b, k, rows) / 9, "b": r(b, *(k, n)[::order])} for b, rows, k, n in sizes]


@cases(
    padded=(64, 32, (3, 3), "pads=[1,1,1,1]"),
    strided=(16, 72, (3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    stem=(3, 16, (7, 7), "pads=[3,3,3,3], strides=[2,2]"),
    pointwise=(24, 40, (1, 1), "strides=[1,1]"),
    pointwise_strided=(16, 8, (1, 1), "strides=[2,2]"),
    patches=(3, 24, (4, 4), "strides=[4,4]"),
    dilated=(8, 5, (3, 2), "dilations=[2,3], pads=[2,0,1,3]"),
    unpadded=(24, 8, (2, 3), "strides=[1,2]"),
    same=(10, 12, (3, 3), 'auto_pad="SAME_UPPER", strides=[2,2]'),
    grouped=(16, 24, (3, 3), "group=4, pads=[1,1,1,1]"),
    narrow_groups=(32, 32, (3, 3), "group=8, pads=[1,1,1,1]"),
    narrow_groups_strided=(16, 16, (3, 2), "group=8, strides=[1,2]"),
    depthwise=(40, 40, (5, 5), "group=40, pads=[2,2,2,2], strides=[2,2]"),
    depthwise_wide=(2048, 2048, (3, 3), "group=2048, pads=[1,1,1,1]"),
    depthwise_ragged=(11, 11, (3, 3), "group=11, pads=[1,0,1,2], dilations=[1,2]"),
    depth_multiplier=(4, 8, (3, 3), "group=4"),
    one_axis=(8, 16, (5,), "pads=[2,2]"),
    three_axes=(2, 3, (2, 3, 2), "pads=[1,0,1,0,1,1]"),
    volume=(64, 24, (3, 3, 3), "pads=[1,1,1,1,1,1]"),
    volume_strided=(68, 8, (3, 2, 2), "pads=[2,0,1,1,1,0], strides=[2,1,2], dilations=[2,3,1]"),
    volume_unpadded=(72, 8, (2, 2, 3), "strides=[3,1,1]"),
    volume_narrow=(12, 8, (3, 3, 3), "pads=[1,1,1,1,1,1], strides=[2,1,1]"),
    volume_grouped=(16, 8, (3, 3, 3), "group=2, pads=[1,1,1,1,1,1]"),
    volume_depthwise=(4, 4, (3, 3, 3), "group=4, pads=[1,1,1,1,1,1]"),
    volume_patches=(3, 16, (2, 2, 2), "strides=[2,2,2]"),
    volume_in_time=(8, 8, (3, 1, 1), "pads=[1,0,0,1,0,0]"),
    volume_in_space=(8, 8, (1, 3, 3), "pads=[0,1,1,0,1,1]"),
)
def convolution(channels, filters, window, attributes, calls=((1, (9, 8, 4)), (2, (12, 15, 3)))):
    r = normal(3)
    groups = int(attributes.partition("group=")[2].partition(",")[0] or 1)
    w = r(filters, channels // groups, *window)
    free = ",".join("?" * len(window))
    m = model(
        f"""
    g (float[N,{channels},{free}] x) => (float[N,{filters},{free}] y) {{
        raw = Conv<{attributes}>(x, w, b)
        y = Relu(raw)
    }}""",
        w=w / f32(w[0].size ** 0.5),
        b=r(filters),
    )
    return m, [{"x": r(n, channels, *space[: len(window)])} for n, space in calls]


@cases(
    maximum=("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>",),
    average=("AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>",),
    average_with_padding=(
        "AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1>",
    ),
    whole=("GlobalAveragePool",),
)
def pool_after_convolution(pool):
    r = normal(4)
    m = model(
        f"""
    g (float[N,8,H,W] x) => (float[N,24,?,?] y) {{
        features = Conv(x, w)
        y = {pool}(features)
    }}""",
        w=r(24, 8, 1, 1) / 3,
    )
    return m, [{"x": r(n, 8, h, w)} for n, h, w in ((1, 7, 7), (3, 4, 10), (1, 40, 33))]


@cases(
    maximum=("MaxPool<kernel_shape=[3,2,2], strides=[2,2,1], pads=[1,0,1,1,1,0], ceil_mode=1>",),
    average=("AveragePool<kernel_shape=[2,3,2], strides=[1,2,2], pads=[1,1,0,0,1,1]>",),
)
def pool_of_a_volume(pool):
    r = normal(4)
    m = model(f"g (float[N,5,D,H,W] x) => (float[N,5,?,?,?] y) {{ y = {pool}(x) }}")
    return m, [{"x": r(n, 5, *space)} for n, space in ((1, (4, 7, 7)), (2, (9, 4, 10)))]


@cases(by_head=(64, (0, 1, 2, 3)), heads_last=(32, (0, 3, 1, 2)))
def attention_with_a_stored_bias(size, order, calls=((1, 3, 5), (2, 70, 131), (1, 9, 128))):
    m = model(
        f"""
    g (float[B,2,Q,{size}] q, float[B,2,K,{size}] k, float[B,2,K,{size}] v, float[1,?,?,?] table) => (float[B,2,Q,{size}] y) {{
        kt = Transpose<perm=[0,1,3,2]>(k)
        raw = MatMul(q, kt)
        scaled = Mul(raw, scale)
        bias = Transpose<perm={list(order)}>(table)
        scores = Add(scaled, bias)
        weights = Softmax<axis=-1>(scores)
        y = MatMul(weights, v)
    }}""",
        scale=f32(size**-0.5),
    )
    r = normal(5)
    return m, [
        {
            "q": r(n, 2, q, size),
            "k": r(n, 2, k, size),
            "v": r(n, 2, k, size),
            "table": r(*i64([1, 2, q, k])[np.argsort(order)]),
        }
        for n, q, k in calls
    ]


@cases(
    unmasked=(64, "unmasked", -np.inf),
    padded=(32, "padded", -np.inf),
    causal=(64, "causal", -np.inf),
    causal_finite=(16, "causal", -60000),
    full=(40, "full", -np.inf),
    odd_head=(12, "causal", -np.inf),
    wide_head=(128, "padded", -np.inf),
)
def attention(size, mask, fill, calls=((1, 1, [0]), (70, 70, [0, 3]), (5, 140, [0, 100]))):
    """As PyTorch exports it. With a past, the keys outnumber the queries; some rows are masked whole."""
    conditions = {
        "unmasked": "LessOrEqual(zero, query)",
        "padded": "Identity(present)",
        "causal": "And(past, present)",
        "full": "Xor(past, present)",
    }
    m = model(
        f"""
    g (float[B,Q,2,{size}] q, float[B,K,2,{size}] k, float[B,K,2,{size}] v, bool[B,1,1,K] present)
      => (float[B,Q,2,{size}] y) <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{1}}> {{
        q_shape = Shape(q)
        k_shape = Shape(k)
        queries = Gather(q_shape, one)
        keys = Gather(k_shape, one)
        first = Sub(keys, queries)
        query_row = Range(zero, queries, one)
        query = Unsqueeze(query_row, last)
        position = Add(query, first)
        key = Range(zero, keys, one)
        past = LessOrEqual(key, position)
        keep = {conditions[mask]}
        bias = Where(keep, nothing, fill)
        qt = Transpose<perm=[0,2,1,3]>(q)
        kt = Transpose<perm=[0,2,3,1]>(k)
        vt = Transpose<perm=[0,2,1,3]>(v)
        qs = Mul(qt, root)
        ks = Mul(kt, root)
        scores = MatMul(qs, ks)
        masked = Add(scores, bias)
        weights = Softmax<axis=-1>(masked)
        broken = IsNaN(weights)
        mended = Where(broken, nothing, weights)
        mixed = MatMul(mended, vt)
        y = Transpose<perm=[0,2,1,3]>(mixed)
    }}""",
        nothing=f32(0),
        fill=f32(fill),
        root=f32(size**-0.25),
    )
    r = normal(5)
    feeds = []
    for queries, keys, starts in calls:
        # Under a fill that does not absorb the scores, a row that is masked whole depends on rounding.
        present = np.arange(keys) >= i64(starts)[:, None, None, None] * (
            fill < -1e30 or max(starts) <= keys - queries
        )
        n = len(starts)
        feeds.append(
            {
                "q": r(n, queries, 2, size),
                "k": r(n, keys, 2, size),
                "v": r(n, keys, 2, size),
                "present": present,
            }
        )
    return m, feeds


@cases(two_groups=(2, 16, "K"), one_group=(1, 32, "K"), fixed_keys=(3, 8, 21))
def attention_with_grouped_heads(groups, size, keys, calls=((2, 1, 150), (1, 9, 20))):
    """Six heads share their keys and values, which are repeated as PyTorch does. One query is a decoding step."""
    m = model(
        f"""
    g (float[B,6,Q,{size}] q, float[B,{groups},{keys},{size}] k, float[B,{groups},{keys},{size}] v) => (float[B,6,Q,{size}] y)
      <int64[1] axis = {{2}}, int64[5] repeats = {{1,1,{6 // groups},1,1}}, int64[4] merged = {{0,6,-1,{size}}}> {{
        k5 = Unsqueeze(k, axis)
        v5 = Unsqueeze(v, axis)
        k_repeated = Expand(k5, repeats)
        v_repeated = Expand(v5, repeats)
        keys = Reshape(k_repeated, merged)
        values = Reshape(v_repeated, merged)
        kt = Transpose<perm=[0,1,3,2]>(keys)
        raw = MatMul(q, kt)
        scores = Mul(raw, scale)
        weights = Softmax<axis=-1>(scores)
        y = MatMul(weights, values)
    }}""",
        scale=f32(size**-0.5),
    )
    r = normal(6)
    sizes = [(n, queries, length if keys == "K" else keys) for n, queries, length in calls]
    return m, [
        {"q": r(n, 6, queries, size), "k": r(n, groups, length, size), "v": r(n, groups, length, size)}
        for n, queries, length in sizes
    ]


@cases(wide=(520,), narrow=(3,))
def scatters_side_by_side(width, counts=(1, 40, 700, 5000)):
    """They share a launch, unless there are too many updates."""
    m = model(f"""
    g (float[R,{width}] a, float[R,{width}] b, int64[N,1] rows, float[N,{width}] x) => (float[R,{width}] y, float[R,{width}] z) {{
        negative = Neg(x)
        size = Abs(x)
        y = ScatterND(a, rows, negative)
        z = ScatterND(b, rows, size)
    }}""")
    r, picks = normal(8), np.random.default_rng(8)
    calls = [picks.integers(0, 300, (count, 1)) for count in counts]
    # ONNX leaves the order open, so updates to one row are alike.
    return m, [
        {"a": r(300, width), "b": r(300, width), "rows": rows, "x": r(300, width)[rows[:, 0]]}
        for rows in calls
    ]


def residual_mlp_weights(seed=0):
    r = normal(seed + 1)
    return {"w": r(256, 256) / 16, "up": r(256, 512) / 16, "down": r(512, 256) / 22, "b": r(512), "g": r(256)}


def residual_mlp(**weights):
    """The norm's result goes both to a layer and around it."""
    text = """g (float[N,256] x) => (float[N,256] y) {
        h = MatMul(x, w)
        n = LayerNormalization(h, g)
        wide = Gemm(n, up, b)
        active = Gelu(wide)
        narrow = MatMul(active, down)
        y = Add(narrow, n)
    }"""
    return model(text, opset=20, **residual_mlp_weights() | weights)
