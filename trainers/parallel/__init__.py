"""The ranks and their shards. Only this folder knows DeepSpeed."""
