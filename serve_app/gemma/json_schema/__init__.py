"""Read JSON Schema, for the prompt, the parser and the grammar alike."""
