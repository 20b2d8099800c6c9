"""A toy DiffusionGemma for trying the server, and the script that trains it."""
