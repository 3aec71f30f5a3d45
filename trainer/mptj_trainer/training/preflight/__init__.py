"""What a new pod must show before its first step. docs/hardware.md describes the tests."""
