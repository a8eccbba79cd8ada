"""The networks that muskox defines."""
