"""PyTorch's FSDP2: each rank holds a shard of every layer, and gathers the layer when its turn comes."""
