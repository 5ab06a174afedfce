"""Simulated agents, instrumented with the OpenTelemetry SDK, some of them badly."""
