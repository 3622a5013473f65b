# This config selects dual-clip PPO, which also caps the probability ratio where the advantage is negative.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/dual_clip
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, gamma: 1.0, lambda: 1.0, whiten: true, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, clip_low: 0.2, clip_high: 0.2, dual_clip: 3.0, mini_batches: 4, epochs: 1,
        filter_truncated: false, kl_coef: 0.001, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0}
critic: {loss: mse, value_clip: 0.2, mini_batches: 1, filter_truncated: false, noise_normalize: false}
