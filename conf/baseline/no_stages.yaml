# @package _global_
# Ballast without the curriculum.
ballast:
  router: {stages: false}
