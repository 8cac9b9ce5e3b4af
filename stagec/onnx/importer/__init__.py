"""Turns an ONNX model into a `ModelGraph`."""
