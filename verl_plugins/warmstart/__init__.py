"""Supervised warm starts: demonstrations, and the tiny policy that is trained from scratch on them."""

UNFINISHED = "unfinished"  # within the output folder: what a fine-tuning needs to resume
