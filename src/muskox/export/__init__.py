"""Shipping a model as one ONNX file, and running it. Only `writing` needs PyTorch."""
