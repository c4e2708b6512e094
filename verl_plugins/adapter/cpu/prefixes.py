"""The earlier home of `verl_plugins.prefixes.tree`."""

from ...compat import PrefixTree

__all__ = ["PrefixTree"]
