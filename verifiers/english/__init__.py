"""Reads plain English for what a reward depends on: a request for consent, a yes, and a claim that a deed is done."""
