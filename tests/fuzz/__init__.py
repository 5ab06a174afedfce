"""Coverage-guided fuzzing. Run `python -m tests.fuzz TARGET`; it needs `pip install atheris`."""
