# This config selects DAPO: GRPO with a wider upper clip range (clip-higher), a loss that is averaged over tokens,
# dynamic sampling and the soft overlong penalty.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/dapo
rollout: {dynamic_sampling: true, max_refills: 9}
advantage: {estimator: grpo, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.2,
            overlong_penalty: 1.0}
actor: {loss: ppo, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: null, mini_batches: 4, epochs: 1,
        filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null, positive_example_coef: 0.0}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
