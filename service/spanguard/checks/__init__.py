"""Judges a trace's spans. Nothing here reads a clock, a disk or a socket; start at `judge`."""
