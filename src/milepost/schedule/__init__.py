"""When prompts are rolled out, which groups make a batch, and learning from it."""
