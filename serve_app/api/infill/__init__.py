"""Fill in the middle, on the routes that editors know from Mistral and llama.cpp."""
