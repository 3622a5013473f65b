# This config selects VAPO: PPO with decoupled, length-adaptive GAE, and with a negative log-likelihood loss on the
# successful responses. VAPO's paper warms the critic up for about 50 steps; add critic.only_steps=50 to do the same.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/vapo
rollout: {dynamic_sampling: false}
advantage: {estimator: vapo, gamma: 1.0, lambda: 1.0, whiten: true, overlong_buffer_fraction: 0.0, vapo_alpha: 0.05}
actor: {loss: ppo, averaging: token_mean, clip_low: 0.2, clip_high: 0.28, dual_clip: null, mini_batches: 4, epochs: 1,
        filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null, positive_example_coef: 0.1}
critic: {loss: mse, value_clip: 0.2, mini_batches: 1, filter_truncated: false, noise_normalize: false}
