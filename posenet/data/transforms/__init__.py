"""Data augmentation: the transforms, the pipeline that orders them, and the rendering of samples."""
