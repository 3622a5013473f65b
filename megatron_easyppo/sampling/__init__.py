"""The engines that turn tokens into more tokens, and the sync of the actor's weights into them."""
