"""Prints docs/operators.md from the converter registry."""

from castiron import _core

INTRODUCTION = """\
# Operators

`scripts/list_operators.py` writes this page. ONNX opsets from 7 on are read, with local functions.
A node with an attribute that is not listed is refused, as are these:

- shapes that depend on the data of a large tensor, and an `If` whose condition does;
- sequences, optionals, strings, sparse tensors, and float8, 4-bit and 2-bit types;
- `Resize` with antialiasing, `exclude_outside`, `tf_crop_and_resize` or a kept aspect ratio, or with
  `align_corners` and a scale that gives no whole size;
- the indices of `MaxPool`, and the training modes of `BatchNormalization` and `Dropout`.

| Op | First input | Attributes |
|---|---|---|"""

GROUPS = {
    "int8, int16, int32, int64, uint8, uint16, uint32, uint64": "integers",
    "float16, bfloat16, float32, float64": "floats",
    "bool, integers, floats": "any",
}

if __name__ == "__main__":
    print(INTRODUCTION)
    for _, op, dtypes, attributes in _core.operators():
        for members, group in GROUPS.items():
            dtypes = dtypes.replace(members, group)
        print(f"| {op} | {dtypes} | {attributes} |")
