"""Finds where an engine's answers part from those of its source."""

from castiron._verify.comparison import Comparison
from castiron._verify.search import verify
from castiron._verify.verification import Verification

__all__ = ["Comparison", "Verification", "verify"]
