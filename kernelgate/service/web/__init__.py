"""The REST API, OFREP and the dashboard."""
