"""Each contender is a module with `train(work, on_round) -> weights`."""
