"""Counts what the hop does, and exposes it to Prometheus."""
