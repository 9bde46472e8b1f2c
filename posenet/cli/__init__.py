"""The command line, which turns arguments into calls of `posenet.api`."""
