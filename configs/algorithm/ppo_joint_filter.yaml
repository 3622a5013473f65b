# PPO with truncated responses dropped for both models.
actor: {filter_truncated: true}
critic: {filter_truncated: true, noise_normalize: false, mini_batches: 1}
