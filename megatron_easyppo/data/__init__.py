"""Reading the entries of data.train and data.eval: their files, their rows, and the prompts' token ids."""
