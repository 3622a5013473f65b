"""From an entry of data.train or data.eval to its files, their rows, and the tokens that the model is shown."""
