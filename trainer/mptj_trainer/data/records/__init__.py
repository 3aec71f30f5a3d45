"""What a record holds, whatever file it came from: a document, a chat or tokens."""
