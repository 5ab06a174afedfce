"""Marks the spans that findings are about. Nothing else in a span is ever changed."""
