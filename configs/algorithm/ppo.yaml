# This config selects plain PPO, without EasyPPO's three changes. Both models train on truncated responses, all prompts
# have the same weight in the value loss, and the critic takes one optimizer step on each batch.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/ppo
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, epochs: 1, filter_truncated: false, kl_in_reward: false,
        importance_cap: null, positive_example_coef: 0.0}
critic: {loss: mse, mini_batches: 1, filter_truncated: false, noise_normalize: false}
