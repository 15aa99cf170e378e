"""gridsight beside its rivals, in one run. See docs/performance.md."""
