"""The code that runs inside Triton. It needs only numpy and ONNX Runtime."""
