# This config selects plain PPO with one change: truncated responses are left out of both the actor's and the critic's
# loss.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/ppo_joint_filter
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, epochs: 1, filter_truncated: true, kl_in_reward: false,
        importance_cap: null, positive_example_coef: 0.0}
critic: {loss: mse, mini_batches: 1, filter_truncated: true, noise_normalize: false}
