"""Raw prompts: OpenAI Completions, and vLLM's routes for the tokenizer."""
