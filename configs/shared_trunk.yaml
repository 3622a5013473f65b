# This config makes the critic cheaper, in any method that has one. The critic trains only its top four layers, and
# shares the frozen layers below them with the reference model. docs/cheaper_training.md says what that saves and what
# it costs.
# Give it after the config with your model and data: megatron-easyppo train my.yaml shared_trunk
critic: {own_layers: 4}
