"""Environments for tools and tasks that already exist elsewhere."""
