import os

# ONNX Runtime, the oracle, would otherwise report its use over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
