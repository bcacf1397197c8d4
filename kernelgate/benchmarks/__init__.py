"""Benchmarks of the stack itself, one module each. They gate nothing, and are tracked from release to release."""
