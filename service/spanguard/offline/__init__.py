"""Judges captured files as one input, with the checks that the hop uses."""
