"""Label readers, the annotation table, validation, augmentation and batch loading."""
