"""Benchmarks and checks. Run each from the checkout as `python -m scripts.NAME`."""
