"""Benchmarks of the stack itself. They gate nothing, and are tracked from release to release."""
