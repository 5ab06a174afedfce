"""The admin listener: metrics, health, the API and the page."""
