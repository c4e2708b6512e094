"""Starts and meters training runs, for the scripts and the tests."""
