"""The OTLP listeners. Both hand each request to `intake`."""
