"""One module for each label format, and the corrections that they share."""
