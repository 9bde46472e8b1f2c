"""The types that all layers share: skeletons, poses, targets and their geometry."""
