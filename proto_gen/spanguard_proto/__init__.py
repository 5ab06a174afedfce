"""The view schema: OTLP's wire format, read only as deeply as the hop needs."""
