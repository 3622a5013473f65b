"""From prompts to a scored batch: playing episodes, scoring them, and where a step's episodes come from."""
