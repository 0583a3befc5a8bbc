"""From an ONNX file to a graph with its weights, and to the task that it fits."""
