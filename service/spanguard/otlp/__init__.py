"""OTLP's encodings, shared by every stage that reads or writes the protocol."""
