# This config selects Dr. GRPO, a variant of GRPO that divides neither the advantage by the group's standard deviation
# nor the loss by the response's length. It has no KL penalty.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/dr_grpo
rollout: {dynamic_sampling: false}
advantage: {estimator: dr_grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: constant, clip_low: 0.2, clip_high: 0.2, dual_clip: null, mini_batches: 1, epochs: 1,
        filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null, positive_example_coef: 0.0}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
