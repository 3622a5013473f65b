# This config selects SAPO, a variant of GRPO that replaces the clipping of the probability ratio with a smooth sigmoid
# gate.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/sapo
rollout: {dynamic_sampling: false}
advantage: {estimator: grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: sapo, averaging: sequence_mean, clip_low: 0.2, clip_high: 0.2, dual_clip: null, mini_batches: 4,
        epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0, sapo_temperatures: [1.0, 1.05]}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
