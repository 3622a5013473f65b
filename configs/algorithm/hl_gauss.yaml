# This config selects PPO with the HL-Gauss value loss. The critic predicts a distribution over bins, and is trained
# towards a Gaussian around each return.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/hl_gauss
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, gamma: 1.0, lambda: 1.0, whiten: true, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: 10.0, mini_batches: 1, epochs: 1,
        filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null, positive_example_coef: 0.0}
critic: {loss: hl_gauss, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false,
         bins: 101, sigma_bins: 0.75}
