"""Real processes, an OTLP sink and traffic, shared by the tests and the benchmarks."""
