"""The inference loop, the predictor with its PyTorch and ONNX Runtime backends, OOD detection and export."""
