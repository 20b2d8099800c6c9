"""The model's text format: conversations to token ids, and token ids to reasoning, text and calls."""
