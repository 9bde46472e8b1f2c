"""ONNX export, and verification of the exported file."""
