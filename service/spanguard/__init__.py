"""An OTLP hop that finds the tool spans that AI agents lose."""

__version__ = "0.1.0"
