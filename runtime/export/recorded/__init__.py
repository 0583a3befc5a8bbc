"""ONNX written from the operators that an uncompiled run calls, with sizes kept symbolic."""
