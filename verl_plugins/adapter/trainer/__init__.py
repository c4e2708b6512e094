"""Ballast's subclass of verl's trainer, and the stages of its step."""
