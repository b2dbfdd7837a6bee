"""Each section of docs/recipes.md, run as it is written against a server on loopback."""
