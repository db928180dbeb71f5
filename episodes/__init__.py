"""Episodes, each in a process of its own: environments, tools and existing agents."""
