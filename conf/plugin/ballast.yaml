# @package _global_
# Every plugin that fits the job. Add `+plugin=ballast` to its command line, or `- plugin: ballast` to its defaults.
defaults:
  - /own_job
  - _self_

ballast:
  plugins: {ballast: true}
