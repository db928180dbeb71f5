"""The steps from a user's text to a Config. `config.load` puts them together."""
