"""Judges a trace's facts. Nothing here reads a clock, a disk or a socket; start at `judge`."""
