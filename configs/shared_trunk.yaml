# An overlay for any method with a critic: the critic trains only its top four layers, and shares the frozen ones below
# with the reference model. docs/cheaper_training.md says what that saves and what it costs.
critic: {own_layers: 4}
