"""Shipping a model as one ONNX file, and running it. Running the file needs no PyTorch."""
