# This config selects EasyPPO, which is also the default method. It is PPO with three changes: the actor alone leaves
# out truncated responses, each prompt's value loss is divided by the standard deviation of its rewards, and the critic
# takes four optimizer steps on each batch.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/easyppo
rollout: {dynamic_sampling: false}
advantage: {estimator: gae, overlong_buffer_fraction: 0.0}
actor: {loss: ppo, averaging: token_mean, epochs: 1, filter_truncated: true, kl_in_reward: false,
        importance_cap: null, positive_example_coef: 0.0}
critic: {loss: mse, mini_batches: 4, filter_truncated: false, noise_normalize: true}
