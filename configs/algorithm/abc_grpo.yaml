# This config selects ABC-GRPO, a variant of GRPO that clips the probability ratio from above and from below, whatever
# the sign of the advantage.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/abc_grpo
rollout: {dynamic_sampling: false}
advantage: {estimator: grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: abc, averaging: sequence_mean, clip_low: 0.2, clip_high: 0.2, dual_clip: null, mini_batches: 4,
        epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0, abc_bounds: [0.2, 0.2, 0.2, 0.2]}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
