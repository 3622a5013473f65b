# This config selects FlashREINFORCE, which samples one response to each prompt and uses the batch's mean reward as its
# baseline, with no critic. It leaves a response out of the loss if the inference engine's and the trainer's
# probabilities of its tokens differ too much.
# Give it after the config with your model and data: megatron-easyppo train my.yaml algorithm/flash_reinforce
rollout: {dynamic_sampling: false, samples_per_prompt: 1}
advantage: {estimator: batch_centered, gamma: 1.0, lambda: 1.0, whiten: false, overlong_buffer_fraction: 0.0}
actor: {loss: flash_reinforce, averaging: sequence_mean, clip_low: 0.2, clip_high: 0.2, dual_clip: null,
        mini_batches: 1, epochs: 1, filter_truncated: false, kl_coef: 0.0, kl_in_reward: false, importance_cap: null,
        positive_example_coef: 0.0, gate_divergence: 0.003}
critic: {loss: null, value_clip: null, mini_batches: 1, filter_truncated: false, noise_normalize: false}
