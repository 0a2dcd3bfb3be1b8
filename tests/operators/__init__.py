"""Single ONNX nodes with many settings. NODES maps a name to a function that gives a model and its feeds."""

from operators import attention, images, layers, microsoft, quantized, sequences
from operators.building import NODES
from operators.newest import NEWEST

__all__ = ["NEWEST", "NODES", "attention", "images", "layers", "microsoft", "quantized", "sequences"]
