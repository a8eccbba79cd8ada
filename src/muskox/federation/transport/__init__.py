"""Moving packets between a coordinator and its sites."""
