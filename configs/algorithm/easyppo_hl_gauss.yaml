# This config selects EasyPPO with a categorical critic that is trained with the HL-Gauss loss. The combination is this
# project's own, and comes from no paper.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/easyppo_hl_gauss
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, gamma: 1.0, lambda: 1.0, whiten: true, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: 3.0, mini_batches: 1, epochs: 1,
        filter_truncated: true, kl_coef: 0.001, kl_in_reward: false, importance_cap: null, positive_example_coef: 0.0}
critic: {loss: hl_gauss, value_clip: null, mini_batches: 4, filter_truncated: false, noise_normalize: true, bins: 101,
         sigma_bins: 0.75}
