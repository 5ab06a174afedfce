"""Crashes, outages and overload against a real hop. Run `python -m tests.chaos --help`."""
