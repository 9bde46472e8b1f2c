"""Decoding, encoding and drawing of images and video."""
