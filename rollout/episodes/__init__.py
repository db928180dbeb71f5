"""A worker's side of episodes: serving their turns, and making samples of them."""
