# PPO with truncated responses dropped for the actor only.
actor: {filter_truncated: true}
critic: {filter_truncated: false, noise_normalize: false, mini_batches: 1}
