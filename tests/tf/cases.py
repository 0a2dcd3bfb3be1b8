from tf import control, layers, operators, reported  # noqa: F401
from tf.building import CASES

__all__ = ["CASES"]
