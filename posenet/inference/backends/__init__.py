"""Backends that run a network in PyTorch or in an ONNX runtime, with their CPU fast paths."""
