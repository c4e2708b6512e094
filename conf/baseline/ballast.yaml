# @package _global_
# The recipe as it is.
ballast: {enable: true}
