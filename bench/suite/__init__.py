"""`./dev bench`. docs/internals/benchmarks.md gives the method."""
