"""Face models: a published one by name, an ONNX file with a card, or a run folder."""
