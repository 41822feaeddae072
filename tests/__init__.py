"""A package, so that `tests.toys` is ours: a dependency installs a top-level `tests` too."""
