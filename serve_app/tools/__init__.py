"""The benchmark and the check against transformers. Like the engine, they run without Ray or pydantic."""
