"""The earlier home of `verl_plugins.prefixes.tree`."""

from ...prefixes.tree import PrefixTree

__all__ = ["PrefixTree"]
