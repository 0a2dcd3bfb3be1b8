"""Building a graph op by op, and teaching the importer new ops with that."""

from castiron._builder.converter import Node, converter
from castiron._builder.layers import Builder
from castiron._builder.value import Value

__all__ = ["Builder", "Node", "Value", "converter"]
