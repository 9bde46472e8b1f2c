# For a model with a one-to-one head.
name: none
max_detections: null  # per image; by default 5,000, or in evaluation a limit derived from the data
