"""Routes that describe the server, and the playground's files."""
