# This config selects GRPO, which has no critic. A response's advantage is its reward, normalised by the mean and the
# standard deviation of the rewards of all responses to the same prompt.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/grpo
rollout: {dynamic_sampling: false}
advantage: {estimator: grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: sequence_mean, clip_low: 0.2, clip_high: 0.2, dual_clip: null, mini_batches: 1,
        epochs: 1, filter_truncated: false, kl_coef: 0.04, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
