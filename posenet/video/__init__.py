"""Prediction on image files, videos and cameras, with one pipeline for each source."""
