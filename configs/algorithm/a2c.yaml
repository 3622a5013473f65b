# This config selects A2C: the policy gradient without clipping, with advantages from a critic, and one optimizer step
# on each batch.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/a2c
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: unclipped, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: null, mini_batches: 1,
        epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0}
critic: {loss: mse, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
