"""From documents and chats to tokens, with the tokenizer and its chat template."""
