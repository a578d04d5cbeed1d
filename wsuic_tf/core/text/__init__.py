"""The tokenizer, the vocabulary and phrase matching."""
