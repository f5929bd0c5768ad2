"""Between text and tokens: the tokenizer, prompts, prompt files, and reading an answer as it comes."""
