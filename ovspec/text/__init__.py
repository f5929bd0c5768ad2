"""Between text and tokens: the tokenizer, chat templates, prompt files, and reading an answer as it comes."""
