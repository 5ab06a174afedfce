"""Whole processes, measured side by side in one run."""
