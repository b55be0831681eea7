"""The benchmarks of polyad. Run `python -m benchmarks --help` from the repository root."""
