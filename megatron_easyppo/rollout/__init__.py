"""From prompts to a scored batch: the sampling engines and the weight stream into them."""
