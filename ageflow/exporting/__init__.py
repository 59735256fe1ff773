"""Export to TorchScript, `.pt2` and ONNX."""
