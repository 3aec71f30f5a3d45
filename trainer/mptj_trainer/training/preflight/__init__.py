"""What a new pod must show before its first step. docs/preflight.md has the rules."""
