# Plain PPO: none of EasyPPO's three fixes.
actor: {filter_truncated: false}
critic: {filter_truncated: false, noise_normalize: false, mini_batches: 1}
