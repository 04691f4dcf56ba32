"""The Flax decoder, its tokenizer, and Hugging Face import and export."""
