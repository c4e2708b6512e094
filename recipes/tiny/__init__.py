"""The toy model of the CPU recipes: its tokenizer, its optimiser and its way of writing tool calls."""
