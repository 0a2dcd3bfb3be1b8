"""Clients import ONNX Runtime's exceptions from here."""
