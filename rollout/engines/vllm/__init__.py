"""Generation with vLLM. Only this folder touches its private parts."""
