"""The model before it is sharded: its definition, its precision, LoRA, attention and experts."""
