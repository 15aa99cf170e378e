"""Programs for working on gridsight. They are not part of the package."""
