"""From an entry of data.train or data.eval to its files, their rows, and the problems in those."""
