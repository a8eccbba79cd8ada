"""From one file to its pixels."""
