"""Speed and accuracy, each as a ratio or a rate within one run."""
