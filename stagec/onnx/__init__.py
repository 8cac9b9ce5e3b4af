"""Reading and writing ONNX models. It needs the `onnx` extra."""
