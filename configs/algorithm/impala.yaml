# This config selects IMPALA, which is meant for asynchronous rollouts. V-trace corrects the advantages and the critic's
# targets for responses that were sampled from older weights.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/impala
rollout: {dynamic_sampling: false}
advantage: {estimator: vtrace, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0,
            vtrace_caps: [1.0, 1.0]}
actor: {loss: unclipped, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: null, mini_batches: 1,
        epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0}
critic: {loss: mse, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
