"""Experiments on the method, and their plots."""
