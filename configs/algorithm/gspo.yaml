# This config selects GSPO, a variant of GRPO that computes and clips one probability ratio for each whole response,
# instead of one for each token.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/gspo
rollout: {dynamic_sampling: false}
advantage: {estimator: grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: gspo, averaging: sequence_mean, clip_low: 0.0003, clip_high: 0.0004, dual_clip: null, mini_batches: 4,
        epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
