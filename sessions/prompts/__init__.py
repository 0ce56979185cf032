"""Messages to exact tokens, through the model's own chat template and tokenizer."""
