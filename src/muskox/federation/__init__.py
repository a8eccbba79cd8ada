"""Training across machines: one more backend under the same round loop and client step."""
