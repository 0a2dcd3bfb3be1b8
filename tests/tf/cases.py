from tf import control, images, layers, operators, reported, windows  # noqa: F401
from tf.building import CASES

__all__ = ["CASES"]
