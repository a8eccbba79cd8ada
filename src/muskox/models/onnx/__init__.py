"""Writing ONNX graphs, running them, and converting them to PyTorch."""
