# Stands in for verl's config where a command reads only Ballast's own sections, to start quickly.
defaults:
  - model_engine: dp
