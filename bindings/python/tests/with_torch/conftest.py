"""Tests that need the wheel's `torch` extra. `.ci/full torch` runs them."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("transformers") else ["*"]
