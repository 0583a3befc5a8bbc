"""An ONNX graph as a cell, and the cells that fit one to each task."""
